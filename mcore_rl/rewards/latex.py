"""Finding the final answer in a response or a worked solution, and respelling it as math-verify can read it."""

import re

TAIL = 4096
"""Characters at the end of a text in which an answer without a box is sought."""
_BOX = re.compile(r"\\(?:boxed|fbox)\s*")
_BRACES = re.compile(r"\\.|[{}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\] ,]|\\q?quad|\\text\{\s*(?:and|or)\s*\}|and|or)*+")
_MARKER = re.compile(r"(?i)\banswer\b[*\s]{0,8}:|\banswer is\b[*\s]{0,8}:?|^#### (?=[-*$\\\d])|<answer>", re.MULTILINE)
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE]\+?(-?)0*(\d{1,3})(?![\w^]|\.\d)")
_NAMES = "sqrt|pi|(?:arc)?(?:sin|cos|tan)|cot|sec|csc|log|ln|exp"
_RESPELLINGS = [
    (r"(?<=[\w)])\*\*(?=[\w(-])", "^"),
    (r"\*\*|`|\\?\$|(?<!\\)\\[()\[\]]|\\displaystyle|\\(?:left|right)(?![a-z])\.?|\\!\s*", ""),
    (r"\{,\}", ","),
    (r"(?<=\d)\\[, ](?=\d{3}(?!\d))", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~|\s", " "),
    ("\N{MINUS SIGN}|\N{EN DASH}", "-"),
    ("\N{MULTIPLICATION SIGN}|(?<=\\d) ?[x*] ?(?=10\\^)", r"\\times "),
    ("\N{GREEK SMALL LETTER PI}", r"\\pi "),
    ("\N{INFINITY}", r"\\infty "),
    ("\N{DEGREE SIGN}", r"^\\circ"),
    ("\N{SQUARE ROOT}(\\d+)", r"\\sqrt{\1}"),
    ("\N{SQUARE ROOT}", r"\\sqrt"),
    (r"\b(?:np|numpy|math)\.", ""),
    (rf"(?<![\\a-zA-Z])({_NAMES})(?![a-zA-Z])", r"\\\1"),
    (r"\\sqrt\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"(?<=\d)\.(?![\d.])", ""),
    (r"\^(-\d+|\d{2,})", r"^{\1}"),
    (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"\\[dt]frac", r"\\frac"),
]
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox|operatorname|begin|end) ?\{([^{}]*)\}")


def final_answer(text: str) -> str | None:
    """Returns what is in the last box, or what follows a later "Answer:". Boxes side by side are one list."""
    boxes = _boxes(text)
    rest = text[boxes[-1][1] if boxes else 0 :][-TAIL:]
    if markers := list(_MARKER.finditer(rest)):
        lines = rest[markers[-1].end() :].partition("</answer>")[0].splitlines()
        marked = next((line for line in lines if respelt(line)), None)
        if marked and (not boxes or (is_formula(respelt(marked)) and re.search(r"\d", marked))):
            return marked
    contents: list[str] = []
    for number, (_, end, content) in reversed(list(enumerate(boxes))):
        if contents and not _BETWEEN_BOXES.fullmatch(text, end, boxes[number + 1][0]):
            break
        contents.append(content)
    return ", ".join(reversed(dict.fromkeys(contents))) if boxes else None


def respelt(answer: str) -> str:
    """Removes Markdown, delimiters and spacing, and turns Unicode's and Python's notation into LaTeX."""
    for pattern, replacement in _RESPELLINGS:
        answer = re.sub(pattern, replacement, answer)
    return answer.strip(" *").removesuffix(".").strip()


def with_powers_of_ten(text: str, around: str = "") -> str:
    """math-verify reads 4.5e33 as a multiple of Euler's number."""
    return _SCIENTIFIC.sub(rf"{around}\1 \\times 10^{{\2\3}}{around}", text)


def is_formula(answer: str) -> bool:
    """Whether a respelt answer is mathematics or a single word, as opposed to a sentence."""
    bare = re.sub(r"\\[a-zA-Z]+|\b(?:and|or)\b", " ", _TEXT.sub(" ", answer))
    return " " not in answer or not re.search(r"(?:^| )(?:[a-zA-Z]{3,}|is|it|so|to|of)(?:[ ,.:]|$)", bare)


def as_text(answer: str) -> str:
    """The form in which respelt answers are compared as text. Words and a choice such as (B) have no case."""
    text = _TEXT.sub(r"\1", answer).replace(" ", "")
    word = re.fullmatch(r"\(([a-zA-Z])\)|([a-zA-Z]+)", text)
    return (word[1] or word[2]).lower() if word else text


def _boxes(text: str) -> list[tuple[int, int, str]]:
    """Returns the start, end and content of each outermost box."""
    boxes, position = [], 0
    while box := _BOX.search(text, position):
        if not text.startswith("{", box.end()):  # MATH also has `\boxed 2`
            content = re.split(r"[\s$]", text[box.end() : box.end() + 100])[0]
            boxes.append((box.start(), position := box.end() + len(content), content))
            continue
        depth = 0
        for brace in _BRACES.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                boxes.append((box.start(), position := brace.end(), text[box.end() + 1 : brace.start()]))
                break
        else:
            break
    return boxes
