"""From prompts to scored episodes: environments, tools and the workers that play them. It needs no trainer."""
