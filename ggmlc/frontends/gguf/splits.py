r"""How each `tokenizer.ggml.pre` cuts text into words, as PCRE2 patterns that cut where llama.cpp does.

Long runs are matched by character classes alone: PCRE2 runs out of stack on a repeated group, and OpenVINO then
reports no match.
"""

from typing import NamedTuple

from ggmlc.tokenizer.vocabulary import WholeWords


class SplitRule(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: WholeWords = WholeWords.NONE
    adds_bos: bool = False  # unless the file says otherwise
    adds_separator: bool = False  # likewise, between the texts of a pair


def _any_of(ranges: str) -> str:
    """A character class, from hexadecimal code points and ranges of them."""
    return "[" + "".join("-".join(rf"\x{{{end}}}" for end in span.split("-")) for span in ranges.split()) + "]"


_SPACE = r"\p{White_Space}"  # PCRE2's \s also takes U+180E
_SPACES = rf"{_SPACE}+(?!\P{{White_Space}})|{_SPACE}+"  # a run leaves its last space to the next word
_BREAKS_OR_SPACES = rf"{_SPACE}*[\r\n]+|{_SPACES}"
_SIGN = rf"[^{_SPACE}\p{{L}}\p{{N}}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"'(?:[stmd]|[rv]e|ll)| ?\p{{L}}+| ?\p{{N}}+| ?{_SIGN}+|{_SPACES}"
_PHRASE = rf" ?[^{_SPACE}(|).,!?\x{{2026}}\x{{3002}}\x{{FF0C}}\x{{3001}}\x{{964}}\x{{6D4}}\x{{60C}}]+"

# DeepSeek's ranges, without the white space that lies inside them, which llama.cpp does not match there.
_DEEPSEEK_SCRIPTS = _any_of("800-167F 1681-1FFF 200B-2027 202A-202E 2030-205E 2060-2FFF 3001-9FA5 AC00-D7FF")
_DEEPSEEK_SIGNS = _any_of("21-2F 3A-7E 2018-201F 3001-3002 FF01-FF0F FF1A-FF5E")
_DEEPSEEK_LETTERS = _any_of(
    "41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376-377 37B-37D 37F 386 388-38A 38C 38E-3A1 "
    "3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA 1CBD-1CBF 1D00-1D2B 1D6B-1D77 1D79-1D9A "
    "1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 "
    "1FC6-1FCC 1FD0-1FD3 1FD6-1FDB 1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128 "
    "212A-212D 212F-2134 2139 213C-213F 2145-2149 214E 2183-2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2-2CF3 A640-A66D "
    "A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A FF41-FF5A 10400-1044F "
    "104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF 1E900-1E943"
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    _any_of("3040-30FF 4E00-9FA5") + "+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BREAKS_OR_SPACES,
)


def _gpt4(number: str, letter: str = r"\p{L}", after_signs: str = r"[\r\n]*") -> str:
    signs = rf" ?[^{_SPACE}{letter}\p{{N}}]+{after_signs}"
    return f"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}|{signs}|{_BREAKS_OR_SPACES}"


def _by_case(number: str, suffix: str = "") -> str:
    """Cuts before a capital. As in llama.cpp, letters outside ASCII and all marks count as either case."""
    upper, lower = (rf"[^{other}\p{{N}}\p{{P}}\p{{S}}\p{{Z}}\p{{C}}]" for other in ("a-z", "A-Z"))
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{number}| ?{_SIGN}+[\r\n/]*|{_BREAKS_OR_SPACES}"


_RULES = {
    "default": SplitRule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": SplitRule((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert": SplitRule(
        (_GPT2,)
    ),
    "roberta-bpe jina-v1-en": SplitRule((_GPT2,), adds_separator=True),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": SplitRule((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": SplitRule(
        (_gpt4(_THREE_DIGITS),), WholeWords.ALL, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": SplitRule((_gpt4(_THREE_DIGITS),)),
    "glm4 glm5": SplitRule((_gpt4(_THREE_DIGITS),), WholeWords.ALL),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo domyn-edge hunyuan solar-open grok-2 bailingmoe bailingmoe2 "
    "llada-moe": SplitRule((_gpt4(_DIGIT),)),
    "qwen35": SplitRule((_gpt4(_DIGIT, letter=r"\p{L}\p{M}"),)),
    "seed-coder": SplitRule((_gpt4(_DIGIT, after_signs=""),)),
    "minicpm5": SplitRule((_THREE_DIGITS, _gpt4(r"\p{N}+")), WholeWords.ALL),
    "tekken pixtral": SplitRule((_by_case(_DIGIT),), WholeWords.ALL, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": SplitRule((_by_case(_THREE_DIGITS, f"(?:{_CONTRACTION})?"),)),
    "deepseek-llm": SplitRule(
        (
            r"[\r\n]",
            f"{_SPACE}?{_DEEPSEEK_LETTERS}+",
            f"{_SPACE}?{_DEEPSEEK_SIGNS}+",
            rf"{_SPACE}++(*SKIP)\z",  # without the skip, each space of a run would scan the rest of it
            f"{_DEEPSEEK_SCRIPTS}+",
            r"\p{N}+",
        )
    ),
    "deepseek-coder": SplitRule(
        (r"[\r\n]", rf"{_SPACE}?\p{{L}}+", rf"{_SPACE}?\p{{P}}+", f"{_DEEPSEEK_SCRIPTS}+", _DIGIT)
    ),
    "deepseek-v3 hunyuan-dense joyai-llm": SplitRule(_DEEPSEEK_V3),
    "bloom poro-chat gpt3-finnish": SplitRule((_PHRASE,)),
    "viking": SplitRule((_PHRASE, _DIGIT)),
}
SPLIT_RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}
GEMMA4_RULE = SplitRule((r"\n+",), WholeWords.LINE_ENDS, adds_bos=True)
