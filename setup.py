from setuptools import find_packages, setup

# mcore_rl/bridges and mcore_rl/patches are symlinks, which find_packages follows.
setup(
    packages=find_packages(include=["mcore_rl*"]),
    package_data={"mcore_rl": ["py.typed"], "mcore_rl.run.report": ["*.html", "*.css", "*.js", "uplot/*"]},
)
