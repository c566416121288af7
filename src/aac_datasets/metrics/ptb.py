"""Penn Treebank tokenization without Java, equal to the COCO toolkit's use of CoreNLP 3.4.1.

The rules were derived from that tokenizer's output, and the tests compare the two. At each
position the longest match wins, and the earlier rule wins a tie. If a rule has a group, the group
is the token, and the remainder is trailing context that only counts toward the match length.
Before matching, non-ASCII letters are replaced by é, digits by ೯ and diacritics by ˘.
"""

import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import cache, lru_cache
from itertools import chain

import regex


class _Action(Enum):
    """The transformation that a rule applies to its token."""

    KEEP = auto()
    STRIP_SOFT_HYPHENS = auto()
    NORMALIZE_QUOTES = auto()
    ESCAPE_BRACKETS = auto()
    UNESCAPE_AMP = auto()
    MAP_SYMBOL = auto()
    DROP = auto()


_SYMBOL_TOKENS = (
    dict(zip("()[]{}", "-lrb- -rrb- -lsb- -rsb- -lcb- -rcb-".split(), strict=True))
    | dict(zip("¼½¾⅓⅔¢£", "1/4 1/2 3/4 1/3 2/3 cents #".split(), strict=True))
    | dict.fromkeys("\x80¤₠€", "$")
    | {"&lt;": "<", "&gt;": ">"}
)
_ASCII_QUOTES = str.maketrans(
    dict.fromkeys("\x91\u2018\u201b\u2039", "`")
    | dict.fromkeys("\x92\u2019\u203a", "'")
    | dict.fromkeys("\x93«“", "``")
    | dict.fromkeys("\x94»”", "''")
)
_DIACRITIC = (
    "[\u02c2-\u036f\u0375\u0384\u0385\u0483-\u0487\u055a-\u055f\u0591-\u05bd\u05bf\u05c1\u05c2"
    "\u05c4\u05c5\u05c7\u0615-\u061a\u064b-\u065e\u0670\u06d6-\u06ed\u0730-\u074c\u07a6-\u07b0"
    "\u0900-\u0903\u093c-\u094e\u0951-\u0955\u0962\u0963\u0981-\u09cd\u0a01-\u0a4f\u0a81-\u0acf"
    "\u0bbe-\u0bcd\u0c01-\u0c56\u0d3e-\u0d48\u0e31-\u0e3a\u0e47-\u0e4e\u0eb1-\u0ecd]"
)
# Each is a token. A character that no rule matches, such as an emoji, only separates tokens.
_SYMBOLS = (
    "[%&*+/<=>@\\\\^_|~¡¥-©¬®-´¶-¹¿×÷\u037e\u0387\u0589\u05be\u05c0\u05c3\u05c6\u05f3\u05f4"  # noqa: RUF001
    "\u0600-\u060c\u061b\u061e\u061f\u066a\u066d\u06d4\u0964\u0965\u0e3f\u2016\u2017\u2020-\u2023"
    "\u2030-\u2038\u203b\u203e-\u2042\u2044\u207a-\u207e\u208a-\u208e\u20a4\u2100-\u214f"
    "\u2155-\u215e\u2190-\u2bff\u3001\u3002\u3012\u30fb\uff01-\uff65\uffe0\uffe1\uffe5\uffe6]"
)


def _build_alternation(words: str) -> str:
    """Return a pattern for any of `words`, case-insensitive outside square brackets."""
    ordered = sorted(words.split(), key=len, reverse=True)
    return "(?i:{})".format("|".join(ordered).replace("[", "(?-i:[").replace("]", "])"))


# Abbreviations keep their period: these in any context, even before a single letter ...
_FINAL_ABBREVIATION = _build_alternation(
    "jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri "
    "ala ariz calif colo conn ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla penn "
    "tenn va vt wis wisc wyo [A]z [A]rk [D]el [I]ll [L]a [M]ass [M]iss [O]re [P]a [T]ex [W]ash "
    "assn bancorp bhd bros co corp cos inc intl ltd plc pp?t[ey]s? rt sys univ bldg blvd rd sq "
    r"al esq est etc ext jr seq sr tel ed\.d ph\.d"
)
# ... these unless a letter follows ...
_TITLE_ABBREVIATION = _build_alternation(
    "adj adm adv alex assoc asst atty attys ave brig capt cf cie cmdr col comdr cpl dept det dr "
    "drs elec ens ft gen gov govs hon insp invt jos lieut lt maj messrs m[ft]g mlle mme mr mrs ms "
    "msgr mt natl pfc ph pres prof profs pvt rep reps rev sen sens sfc sgt spc st ste supt supts "
    "treas vs wm"
)
# ... and these only before a number.
_NUMBER_ABBREVIATION = _build_alternation("art ca fig figs no nos op pp prop")
# A single letter loses its period before these.
_SENTENCE_STARTER = _build_alternation(
    "[A] [A]bout [A]ccording [A]dditionally [A]fter [A]n [A]s [A]t [B]ut [E]arlier [H]e [H]er "
    "[H]ere [H]owever [I]f [I]n [I]t [L]ast [M]any [M]ore [N]ow [O]nce [O]ne [O]ther [O]ur [S]he "
    "[S]ince [S]o [S]ome [S]uch [T]hat [T]he [T]heir [T]hen [T]here [T]hese [T]hey [T]his [W]e "
    r"[W]hat [W]hen [W]hile [Y]et [Y]ou [M]r\. [M]s\."
)
_FILE_EXTENSION = _build_alternation(
    "bat bmp c cgi class cpp dll doc docx exe gif gz h htm html jar java jpeg jpg mov mp3 pdf php "
    "pl png ppt ps py sql tar txt wav x xml zip"
)

_SPACE = "[ \t\n\xa0\u2000-\u200a\u3000]"
_DIGIT = "[0-9೯]"
_LETTER = "[A-Za-zé]"
_ALNUM = "[A-Za-zé0-9೯]"
_WORD_CHARACTER = "(?:[A-Za-zé˘\xad]|&(?i:[aeiou](?:acute|grave|uml));)"
_APOSTROPHE = "(?:['\x92\u2019]|&(?i:apos);)"
_APOSTROPHE_LIKE = "(?:['`\x91\x92\u2018\u2019\u201b]|&(?i:apos);)"

_WORD_PART = f"{_WORD_CHARACTER}(?:{_WORD_CHARACTER}|{_DIGIT})*+"
_WORD = f"{_WORD_PART}(?:[.!?]{_WORD_PART})*"
_VERB_SUFFIX = "(?i:[msd]|re|ve|ll)"
_CLITIC = _APOSTROPHE + _VERB_SUFFIX
_NEGATION = f"[nN]{_APOSTROPHE_LIKE}[tT]"
_ACRONYM = r"(?:(?i:(?:canada|sino|korean|eu|japan|non)-u\.s|u\.s\.-u\.(?:k|s\.s\.r))|{})".format(
    r"[A-Za-z](?:\.[A-Za-z])+"
)
_COMPOUND_PART = f"(?:[dDoOlL]{_APOSTROPHE_LIKE}{_ALNUM})?{_ALNUM}+"
_COMPOUND = f"{_COMPOUND_PART}(?:[-_\u058a\u2010\u2011]{_COMPOUND_PART})*"
_HYPHENATED = rf"[A-Za-z0-9][A-Za-z0-9.,\xad]*+(?:-(?:{_ACRONYM}\.|[A-Za-z0-9\xad]+))+"
_SLASHED = "[A-Za-z0-9]++(?:-[A-Za-z]+){0,2}"
_CAPITALS = "[A-Z]++(?:(?:&(?i:amp);|[+&])[A-Z]+)+"
_TAG_NAME = "[A-Za-z][A-Za-z0-9_:.-]*+"
_ATTRIBUTE = f"""{_TAG_NAME}(?: *= *(?:'[^']*'|"[^"]*"))?"""
_TAG = rf"<(?:[!?][A-Za-z-][^>\n]*|{_TAG_NAME}(?: +{_ATTRIBUTE})* */?|/{_TAG_NAME}) *>"
_URL_END = r'[^ \t\n"<>|.!?(){},-]'
_URL_PATH = rf'/[^ \t\n"<>|()]+{_URL_END}'
_EMAIL_CLASS_PREFIX = r'[^ \t\n"<>|(){}\xa0'
_EMAIL = (
    rf"(?:<|&(?i:lt);)?[a-zA-Z0-9]{_EMAIL_CLASS_PREFIX}]*"
    rf"@(?:{_EMAIL_CLASS_PREFIX}.]++\.)*{_EMAIL_CLASS_PREFIX}.]+>?"
)
_EYE = "[-^x=~<>']"  # of an emoticon

_RULES = {
    r"(?i:c\+\+|[cf]#)": _Action.KEEP,
    "(?i:(can)not|(gon|wan)na|(got)ta|(lem|gim)me)": _Action.KEEP,
    "('[tT])(?i:is|was)": _Action.KEEP,
    _TAG: _Action.KEEP,
    "&(?i:md|mdash|ndash|nbsp);|[\x96\x97\u2013-\u2015…]": _Action.DROP,
    "&(?i:amp);": _Action.UNESCAPE_AMP,
    "&(?:(?i:ht|tl|ur|lr|qc|ql|qr|odq|cdq)|#[0-9]+);": _Action.KEEP,
    f"({_WORD}){_CLITIC}": _Action.STRIP_SOFT_HYPHENS,
    f"([A-Za-z\xad]*[A-MO-Za-mo-z]\xad*){_NEGATION}": _Action.STRIP_SOFT_HYPHENS,
    _WORD: _Action.STRIP_SOFT_HYPHENS,
    # Words that contain an apostrophe.
    f"{_APOSTROPHE}(?i:n{_APOSTROPHE}?|em|[2-9]0s|till?|cause)": _Action.KEEP,
    f"(?i:dunkin|somethin|ol|[ldj]){_APOSTROPHE}": _Action.KEEP,
    f"[A-HJ-XZn]{_APOSTROPHE_LIKE}{_LETTER}{{2,}}": _Action.KEEP,
    f"{_LETTER}+[aeiouyAEIOUY]{_APOSTROPHE_LIKE}[aeiouA-Z]{_LETTER}*": _Action.KEEP,
    r"(?i:cont'd\.?|nor'easter|c'mon|e'er|s'mores|ev'ry|li'l|nat'l)": _Action.KEEP,
    f"[oO]{_APOSTROPHE_LIKE}[oO]": _Action.KEEP,
    f"([yY]{_APOSTROPHE}){_LETTER}": _Action.KEEP,
    # URLs, email addresses, handles and hashtags; then clitics.
    rf'(?i:https?)://[^ \t\n"<>|(){{}}]+{_URL_END}': _Action.KEEP,
    rf'(?i:www)\.(?:[^ \t\n"<>|.!?(){{}},]++\.)+[a-zA-Z]{{2,4}}(?:{_URL_PATH})?': _Action.KEEP,
    rf"""(?:[^ \t\n"`'<>|!(){{}},-_$]++\.)+(?i:com|net|org|edu)(?:{_URL_PATH})?""": _Action.KEEP,
    _EMAIL: _Action.KEEP,
    f"@[a-zA-Z_][a-zA-Z_0-9]*|#{_WORD_CHARACTER}+": _Action.KEEP,
    f"({_CLITIC})[^A-Za-z]": _Action.NORMALIZE_QUOTES,
    f"({_NEGATION})[^A-Za-z]": _Action.NORMALIZE_QUOTES,
    # Numbers.
    f"{_DIGIT}{{1,2}}[-/]{_DIGIT}{{1,2}}[-/]{_DIGIT}{{2,4}}": _Action.KEEP,
    f"[-+]?(?:{_DIGIT}*+(?:[.:,\xad\u066b\u066c]{_DIGIT}+)+|{_DIGIT}+)": _Action.STRIP_SOFT_HYPHENS,
    "[\u207a\u207b\u208a\u208b]?(?:[⁰¹²³⁴-⁹]+|[₀-₉]+)": _Action.KEEP,
    rf"(?:{_DIGIT}{{1,4}}[- \xa0])?{_DIGIT}{{1,4}}(?:\\?/|\u2044){_DIGIT}{{1,4}}": _Action.KEEP,
    "(?i:-[lr][rcs]b-|c\\.d\\.s|pro-|anti-|s&p-500|s&ls)": _Action.KEEP,
    f"(?i:cap|c){_APOSTROPHE}(?i:(?<=p.)n|(?<=c.)est)": _Action.KEEP,
    rf"{_SLASHED}(?:\\?/{_SLASHED}){{1,2}}": _Action.KEEP,
    r"[A-Z]*\$|#+": _Action.KEEP,
    # Words that keep their period.
    rf"({_NUMBER_ABBREVIATION}\.){_SPACE}?{_DIGIT}": _Action.KEEP,
    rf"([A-Za-z])\.{_SPACE}+(?:{_SENTENCE_STARTER}|{_TAG}){_SPACE}": _Action.KEEP,
    rf"({_FINAL_ABBREVIATION}\.)(?s:..)": _Action.KEEP,
    rf"(?:{_ACRONYM}|{_TITLE_ABBREVIATION}|[A-Za-z])\.": _Action.KEEP,
    f"({_ACRONYM}){_SPACE}": _Action.KEEP,
    f"({_APOSTROPHE}[0-9][0-9]){_SPACE}": _Action.KEEP,
    rf"((?:(?:{_WORD_CHARACTER}|{_DIGIT})++\.)+{_FILE_EXTENSION})(?:{_SPACE}|[.?!,])": _Action.KEEP,
    rf"({_WORD}\.)[,;:\u3001]": _Action.STRIP_SOFT_HYPHENS,
    rf"({_HYPHENATED}\.)[,;:\u3001]": _Action.STRIP_SOFT_HYPHENS,
    rf"({_COMPOUND}\.)[,;:\u3001]": _Action.KEEP,
    rf"({_CAPITALS}\.)[,;:\u3001]": _Action.UNESCAPE_AMP,
    # Telephone numbers.
    r"(?:\([0-9]{2,3}\)[ \xa0]?|\+{0,2}(?:[0-9]{2,4}[- \xa0])?[0-9]{2,4}[- \xa0])"
    r"[0-9]{3,4}[- \xa0]?[0-9]{3,5}": _Action.ESCAPE_BRACKETS,
    r"(?:\+{0,2}[0-9]{2,4}\.)?[0-9]{2,4}\.[0-9]{3,4}\.[0-9]{3,5}": _Action.KEEP,
    # Emoticons.
    r"([<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])[^A-Za-z0-9]": _Action.ESCAPE_BRACKETS,
    rf"{_EYE}_{_EYE}|\({_EYE}[_.]?{_EYE}\)|\([\^x=~<>']-[\^x=~<>'`]\)": _Action.ESCAPE_BRACKETS,
    # Compounds, punctuation and symbols.
    _HYPHENATED: _Action.STRIP_SOFT_HYPHENS,
    _COMPOUND: _Action.KEEP,
    _CAPITALS: _Action.UNESCAPE_AMP,
    r"-{5,}|\*+|(?:\\\*){1,3}|@+|_+|<<|>>|[?!]{2,}": _Action.KEEP,
    r"""-{1,4}|\.{3,5}|(?:\.[ \xa0]){2,4}\.|[.,:;?!"]|&(?i:quot);""": _Action.DROP,
    r"(')[A-Za-z][^ \t\n\xa0]": _Action.DROP,
    _CLITIC: _Action.NORMALIZE_QUOTES,
    _NEGATION: _Action.NORMALIZE_QUOTES,
    "''|[`\x91-\x94\u2018-\u201f\u2039\u203a«»]{1,2}|'|&(?i:apos);": _Action.NORMALIZE_QUOTES,
    rf"&(?i:[lg]t);|[()\[\]{{}}¼-¾⅓⅔¢£\x80¤₠€]|{_SYMBOLS}": _Action.MAP_SYMBOL,
}


# The toolkit also lists brackets, but in upper case, so they never match and are not removed.
_PUNCTUATION = {"''", "'", "``", "`", ".", "-"}
_CONTRACTIONS = {"cannot", "gonna", "wanna", "gotta", "lemme", "gimme"}
_PLAIN_TEXT = re.compile(r"[A-Za-z ,]*")
# Only a period, a number or a tag can make a token depend on what follows a space.
_SPAN_BOUNDARY = re.compile(r"(?<![.\d)\s]) +|(?<=[ A-Za-z][A-Za-z]{2}\.) (?=[A-Za-z])")
_LINE_BREAK = re.compile(r"[\n-\r\x85\u2028\u2029]")
_NON_ASCII = re.compile(r"[^\0-\x7f]")
# CoreNLP deletes most scripts' vowel signs, the letters above U+FFFF and the zero-width joiners,
# which splits their words. Here they are letters. None of them occurs in English.
_SCRIPT_LETTER = r"[[\p{L}\p{M}]--[\p{sc=Common}\p{sc=Inherited}\p{sc=Latin}]]"
_NON_LATIN_LETTER = regex.compile(
    rf"{_SCRIPT_LETTER}|(?<={_SCRIPT_LETTER})[\u200c\u200d]", regex.V1
)
_SPAN_CACHE_SIZE = 2**16

_ACTION_FUNCTIONS: dict[_Action, Callable[[str], str]] = {
    _Action.KEEP: str,
    _Action.STRIP_SOFT_HYPHENS: lambda token: token.replace("\N{SOFT HYPHEN}", ""),
    _Action.NORMALIZE_QUOTES: lambda token: token.replace("&apos;", "'").translate(_ASCII_QUOTES),
    _Action.ESCAPE_BRACKETS: lambda token: token.replace("(", _SYMBOL_TOKENS["("]).replace(
        ")", _SYMBOL_TOKENS[")"]
    ),
    _Action.UNESCAPE_AMP: lambda token: token.replace("&amp;", "&"),
    _Action.MAP_SYMBOL: lambda token: _SYMBOL_TOKENS.get(token, token),
    _Action.DROP: lambda _: "",
}


def tokenize_ptb(caption: str) -> list[str]:
    """Return the lowercase tokens of `caption`, without punctuation. Line breaks are spaces."""
    # Fast path: in most captions, all words but the last consist of ASCII letters.
    head, _, last = caption.rpartition(" ")
    if _PLAIN_TEXT.fullmatch(head) and "," not in last:
        words = head.replace(",", " ").lower().split()
        if _CONTRACTIONS.isdisjoint(words):
            words += tokenize_span(last)
            return words
    caption = _LINE_BREAK.sub(" ", caption)
    spans = [caption] if "<" in caption else _SPAN_BOUNDARY.split(caption)
    return list(chain.from_iterable(map(tokenize_span, spans)))


@lru_cache(_SPAN_CACHE_SIZE)
def tokenize_span(span: str) -> tuple[str, ...]:
    """Tokenize a `span` of a caption whose tokens do not depend on the surrounding text."""
    word = span.lower()
    if span.isascii() and span.isalpha() and word not in _CONTRACTIONS:
        return (word,)
    tokens = (token for token in _scan_tokens(span) if token not in _PUNCTUATION)
    return tuple(" ".join(tokens).split())


def _scan_tokens(text: str) -> Iterator[str]:
    masked = _NON_ASCII.sub(_get_placeholder, text) + "\n\n"
    start = 0
    while start < len(text):
        matches = [(m, action) for rule, action in _compile_rules() if (m := rule(masked, start))]
        if not matches:
            start += 1
            continue
        match, action = max(matches, key=lambda pair: pair[0].end())
        end = match.end(match.lastindex or 0)
        yield _ACTION_FUNCTIONS[action](text[start:end].lower())
        start = end


def _get_placeholder(match: re.Match[str]) -> str:
    character = match[0]
    if _NON_LATIN_LETTER.match(match.string, match.start()) and not re.match(_DIACRITIC, character):
        return "é"
    if character > "\uffff":  # in Java, a surrogate pair of two non-letters
        return character
    if character.isalpha():
        return "é"
    if character.isdecimal():
        return "೯"
    return "˘" if re.match(_DIACRITIC, character) else character


@cache
def _compile_rules() -> list[tuple[Callable[[str, int], re.Match[str] | None], _Action]]:
    return [(re.compile(rule, re.ASCII).match, action) for rule, action in _RULES.items()]
