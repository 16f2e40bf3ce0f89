"""Turns the formulas into MathML, which browsers draw without a script from another site."""

import html
import re

from latex2mathml.converter import convert

# How pymdownx.arithmatex marks a formula: in \( \) inside a line, and in \[ \] on its own.
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.S)


def on_page_content(content, page, **_):
    def drawn(match):
        tag, latex = match[1], html.unescape(match[2])
        mathml = convert(latex, display="block" if tag == "div" else "inline")
        if unknown := re.findall(r"\\[a-zA-Z]+", mathml):
            raise ValueError(f"{page.file.src_uri} has a formula with the unknown {unknown[0]}.")
        return f'<{tag} class="formula">{mathml}</{tag}>'

    return FORMULA.sub(drawn, content)
