"""The expression parser. Its trees hold unresolved names, and offsets for messages."""

import math
import re
from dataclasses import dataclass
from typing import Literal, cast

from stangen.errors import SpecError
from stangen.spec import limits
from stangen.spec.document import Node

type Kind = Literal["number", "name", "label", "symbol", "end", "operator", "call", "list"]

KEYWORDS = ("and", "or", "not", "if", "else")
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
# A higher precedence binds more tightly.
PRECEDENCE = {
    "if": 1,
    "or": 2,
    "and": 3,
    "not": 4,
    **dict.fromkeys(COMPARISONS, 5),
    "+": 6,
    "-": 6,
    "*": 7,
    "/": 7,
    "neg": 8,
    "^": 9,
}
_OPERATOR_ALIASES = {
    "**": "^",
    "&&": "and",
    "||": "or",
    "/=": "!=",
    ".EQ.": "==",
    ".NE.": "!=",
    ".LT.": "<",
    ".LE.": "<=",
    ".GT.": ">",
    ".GE.": ">=",
    ".AND.": "and",
    ".OR.": "or",
    ".NOT.": "not",
}
_TOKEN_HINTS = {
    "=": "Compare with `==`. An equation is written `name: expression`.",
    "!": "Write `not`.",
    "&": "Write `and`.",
    "|": "Write `or`.",
    "?": "Write `a if condition else b`.",
    "%": "Write a percentage as a fraction, such as 0.2.",
    "~": "Write the distribution alone, as in `CL: normal(0, 1)`.",
    '"': "Close the quote.",
    "'": "Close the quote.",
    ";": "Remove it. A comment starts with ` #`.",
    ",": "Write decimals with a point, and use commas only between a function's arguments.",
    "\N{MINUS SIGN}": "Type a plain `-`.",
    "\N{EN DASH}": "Type a plain `-`.",
    "\N{LEFT DOUBLE QUOTATION MARK}": 'Type plain quotes: "F".',
}
_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+(?:\.(?![A-Za-z]{2,3}\.)[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
      | (?P<name>[A-Za-z][A-Za-z0-9_]*)
      | (?P<label>"[^"]*"|'[^']*')
      | (?P<symbol>\.[A-Za-z]{2,3}\.|\*\*|&&|\|\||[<>=!/]=|\S)""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class SyntaxNode:
    """A token, or an operator or call with its arguments."""

    kind: Kind
    text: str
    offset: int
    arguments: tuple["SyntaxNode", ...] = ()
    depth: int = 1


def parse_expression(node: Node) -> SyntaxNode:
    parser = _Parser(node)
    syntax = parser.parse_operators(0, depth=1)
    if parser.lookahead.kind != "end":
        raise parser.make_syntax_error("an operator", "Write each operator, as in `2 * CL`.")
    return syntax


def extract_names(text: str) -> set[str]:
    return {match["name"] for match in _TOKEN.finditer(text) if match["name"]}


def _make_token(match: re.Match[str]) -> SyntaxNode:
    kind, text = cast(Kind, match.lastgroup), match[0]
    if kind == "symbol" or text in KEYWORDS:
        kind, text = "symbol", _OPERATOR_ALIASES.get(text.upper(), text)
    return SyntaxNode(kind, text, match.start())


class _Parser:
    def __init__(self, node: Node) -> None:
        self.node = node
        text = str(node.value)
        self.tokens = map(_make_token, _TOKEN.finditer(text))
        self.end = SyntaxNode("end", "", len(text))
        self.lookahead = next(self.tokens, self.end)

    def consume_token(self) -> SyntaxNode:
        token, self.lookahead = self.lookahead, next(self.tokens, self.end)
        return token

    def make_syntax_error(self, expected: str, hint: str) -> SpecError:
        token = self.lookahead
        actual = f"`{token.text}`" if token.text else "the end of the expression"
        if token.text.lower() in KEYWORDS and token.kind == "name":
            hint = f"Write `{token.text.lower()}` in lower case."
        cause = f"expected {expected}, but found {actual}"
        return self.node.make_error(cause, _TOKEN_HINTS.get(token.text, hint), token.offset)

    def expect_symbol(self, symbol: str, hint: str) -> None:
        if self.lookahead.text != symbol:
            raise self.make_syntax_error(f"`{symbol}`", hint)
        self.consume_token()

    def check_depth(self, depth: int, token: SyntaxNode) -> int:
        if depth > limits.MAX_EXPRESSION_DEPTH:
            cause = f"the expression is more than {limits.MAX_EXPRESSION_DEPTH} operations deep"
            hint = "Define subexpressions under `equations`."
            raise self.node.make_error(cause, hint, token.offset)
        return depth

    def make_node(self, kind: Kind, text: str, token: SyntaxNode, *args: SyntaxNode) -> SyntaxNode:
        depth = self.check_depth(1 + max((child.depth for child in args), default=0), token)
        return SyntaxNode(kind, text, token.offset, args, depth)

    def parse_operators(self, min_precedence: int, depth: int) -> SyntaxNode:
        """Parse by precedence climbing, consuming operators above `min_precedence`."""
        depth = self.check_depth(depth, self.lookahead) + 1
        left = self.parse_operand(depth)
        while self.lookahead.kind == "symbol" and self.lookahead.text != "not":
            level = PRECEDENCE.get(self.lookahead.text, 0)
            if level <= min_precedence:
                break
            token = self.consume_token()
            right = self.parse_operators(level - 1 if token.text == "^" else level, depth)
            if token.text == "if":
                self.expect_symbol("else", "Write `a if condition else b`.")
                otherwise = self.parse_operators(0, depth)
                left = self.make_node("operator", "if", token, right, left, otherwise)
            elif token.text in COMPARISONS and self.lookahead.text in COMPARISONS:
                cause = "comparisons cannot be chained"
                raise self.node.make_error(cause, "Write `a < b and b < c`.", self.lookahead.offset)
            else:
                left = self.make_node("operator", token.text, token, left, right)
        return left

    def parse_operand(self, depth: int) -> SyntaxNode:
        if self.lookahead.kind in ("symbol", "end") and self.lookahead.text not in (*"([+-", "not"):
            hint = "Complete the expression. Names use A-Z, a-z, digits and _."
            hint = "Write `a if condition else b`." if self.lookahead.text == "if" else hint
            raise self.make_syntax_error("a number or a name", hint)
        token = self.consume_token()
        match token.kind, token.text:
            case "number", text if math.isinf(float(text)):
                raise self.node.make_error(f"{text} is too large", "Rescale it.", token.offset)
            case "name", name if self.lookahead.text == "(":
                self.consume_token()
                return self.make_node("call", name, token, *self.parse_arguments(")", depth))
            case "symbol", "[":
                return self.make_node("list", "list", token, *self.parse_arguments("]", depth))
            case "symbol", "(":
                inner = self.parse_operators(0, depth)
                self.expect_symbol(")", "Close the parenthesis, and omit no operator.")
                return inner
            case "symbol", "+":
                return self.parse_operators(PRECEDENCE["neg"], depth)
            case "symbol", text:
                name = "neg" if text == "-" else text
                operand = self.parse_operators(PRECEDENCE[name], depth)
                return self.make_node("operator", name, token, operand)
        return token

    def parse_arguments(self, closing: str, depth: int) -> list[SyntaxNode]:
        arguments = [] if self.lookahead.text == closing else [self.parse_operators(0, depth)]
        while self.lookahead.text == ",":
            self.consume_token()
            arguments.append(self.parse_operators(0, depth))
        if self.lookahead.text == "=":
            hint = "Give the values alone, in order."
            raise self.node.make_error("arguments take no names", hint, self.lookahead.offset)
        self.expect_symbol(closing, "Close the bracket, and put commas between arguments.")
        return arguments
