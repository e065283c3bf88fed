"""Language codes: de, deu, ger, de-DE and deu_Latn all mean German, in names, options and a model's tags."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

LANGUAGE_PATTERN = r"^[A-Za-z]{2,3}([_-]([A-Za-z]{2,4}|[0-9]{3})){0,2}$"

# ISO 639's two-letter codes, with their three-letter ones.
_ISO = (
    "aa:aar ab:abk ae:ave af:afr ak:aka am:amh an:arg ar:ara as:asm av:ava ay:aym az:aze ba:bak be:bel bg:bul "
    "bh:bih bi:bis bm:bam bn:ben bo:bod br:bre bs:bos ca:cat ce:che ch:cha co:cos cr:cre cs:ces cu:chu cv:chv "
    "cy:cym da:dan de:deu dv:div dz:dzo ee:ewe el:ell en:eng eo:epo es:spa et:est eu:eus fa:fas ff:ful fi:fin "
    "fj:fij fo:fao fr:fra fy:fry ga:gle gd:gla gl:glg gn:grn gu:guj gv:glv ha:hau he:heb hi:hin ho:hmo hr:hrv "
    "ht:hat hu:hun hy:hye hz:her ia:ina id:ind ie:ile ig:ibo ii:iii ik:ipk io:ido is:isl it:ita iu:iku ja:jpn "
    "jv:jav ka:kat kg:kon ki:kik kj:kua kk:kaz kl:kal km:khm kn:kan ko:kor kr:kau ks:kas ku:kur kv:kom kw:cor "
    "ky:kir la:lat lb:ltz lg:lug li:lim ln:lin lo:lao lt:lit lu:lub lv:lav mg:mlg mh:mah mi:mri mk:mkd ml:mal "
    "mn:mon mr:mar ms:msa mt:mlt my:mya na:nau nb:nob nd:nde ne:nep ng:ndo nl:nld nn:nno no:nor nr:nbl nv:nav "
    "ny:nya oc:oci oj:oji om:orm or:ori os:oss pa:pan pi:pli pl:pol ps:pus pt:por qu:que rm:roh rn:run ro:ron "
    "ru:rus rw:kin sa:san sc:srd sd:snd se:sme sg:sag si:sin sk:slk sl:slv sm:smo sn:sna so:som sq:sqi sr:srp "
    "ss:ssw st:sot su:sun sv:swe sw:swa ta:tam te:tel tg:tgk th:tha ti:tir tk:tuk tl:tgl tn:tsn to:ton tr:tur "
    "ts:tso tt:tat tw:twi ty:tah ug:uig uk:ukr ur:urd uz:uzb ve:ven vi:vie vo:vol wa:wln wo:wol xh:xho yi:yid "
    "yo:yor za:zha zh:zho zu:zul "
)
# Where NLLB names one language of a group, or there is a choice of script.
_NLLB = (
    "ar:arb_Arab ay:ayr az:azj fa:pes ku:kmr lv:lvs mg:plt mn:khk ms:zsm ne:npi no:nob om:gaz or:ory ps:pbt qu:quy "
    "sq:als sw:swh uz:uzn yi:ydd zh:zho_Hans"
)
# ISO 639-2's bibliographic codes, withdrawn codes that are still met, and Tatoeba's for Mandarin.
_OTHERS = (
    "alb:sq arm:hy baq:eu bur:my chi:zh cmn:zh cze:cs dut:nl fil:tl fre:fr geo:ka ger:de gre:el ice:is iw:he "
    "mac:mk mao:mi may:ms per:fa rum:ro slo:sk tib:bo wel:cy"
)
_SHORT = {long.partition("_")[0]: short for short, long in (pair.split(":") for pair in (_ISO + _NLLB).split())}
_SHORT |= dict(pair.split(":") for pair in _OTHERS.split())
_SHORT["nob"] = "nb"
_THREE_LETTERS = dict(pair.split(":") for pair in (_ISO + _NLLB).split())
_SCRIPTS = {"zh_cn": "hans", "zh_sg": "hans", "zh_tw": "hant", "zh_hk": "hant"}  # These regions stand for a script.
_NOT_ENDINGS = ("arg", "asm", "cor", "ori", "run")  # At the end of a file's name, they seldom mean a language.
_CODE = re.compile(LANGUAGE_PATTERN)
_PREFIX = re.compile(r"([^=]{2,12})=(.+)", re.DOTALL)
_COMPRESSED = re.compile(r"\.(gz|zst|zstd|xz|bz2)$", re.IGNORECASE)


class _Meaning(NamedTuple):
    language: str
    script: str | None
    region: str | None


def _meaning(code: str) -> _Meaning:
    language, *rest = re.split("[_-]", code.lower())
    language = _SHORT.get(language, language)
    region = next((part for part in rest if len(part) < 4 and part != "xx"), None)  # mBART has en_XX.
    script = next((part for part in rest if len(part) == 4), _SCRIPTS.get(f"{language}_{region}"))
    return _Meaning(language, script, region)


def base_language(code: str) -> str:
    """Returns the language alone, by its two-letter code if it has one."""
    return _meaning(code).language


def same_language(one: str | None, other: str | None) -> bool:
    """Tells whether two codes can mean the same. Two that name different scripts or regions don't."""
    if not (one and other):
        return one == other
    return all(a == b or not (a and b) for a, b in zip(_meaning(one), _meaning(other), strict=True))


def spelt_as(code: str, known: Iterable[str | None]) -> str:
    """Returns the one of the known codes that means the same, or else the code itself."""
    codes = sorted(filter(None, set(known)))
    if code in codes:
        return code
    found = [each for each in codes if _meaning(each) == _meaning(code)]
    found = found or [each for each in codes if same_language(each, code)]
    return found[0] if len(found) == 1 else code


def is_language(name: str, only_short: bool = False) -> bool:
    """Tells whether a name is plainly a language's code. Runs of format version 1 knew `only_short` ones."""
    if only_short or not _CODE.fullmatch(name):
        return name in _THREE_LETTERS
    if re.fullmatch(r"[a-z]{3}_[A-Z][a-z]{3}", name):  # As NLLB spells any of its 200.
        return True
    language, *rest = re.split("[_-]", name)
    # In en_text and de_raw, the second part is a word.
    has_words = any(part.islower() and len(part) > 2 and part not in _SCRIPTS.values() for part in rest)
    return base_language(language) in _THREE_LETTERS and not has_words


def split_language(source: str) -> tuple[str | None, str]:
    """Splits a source such as `hi=FILE` into its language and its file. Any other source has no language."""
    match = _PREFIX.fullmatch(source)
    if match and _CODE.fullmatch(match[1]) and not Path(source).exists():
        return match[1], match[2]
    return None, source


def language_of(file_name: str, only_short: bool = False) -> str | None:
    """Returns the language in a name such as train.hi, train.hin_Deva.gz or train.hi.txt."""
    _, dot, ending = _COMPRESSED.sub("", file_name).removesuffix(".txt").rpartition(".")
    return ending if dot and ending not in _NOT_ENDINGS and is_language(ending, only_short) else None


def own_code(language: str, codes: Iterable[str]) -> str | None:
    """Returns the one of a model's codes, such as hi_IN, hin_Deva or >>hin<<, that stands for this language."""
    bare = {code.strip("<>_").removeprefix("2"): code for code in sorted(codes, reverse=True)}
    for wanted in (language, _THREE_LETTERS.get(language.lower())):
        if found := [code for name, code in bare.items() if wanted in (name, name.partition("_")[0])]:
            return bare.get(wanted or "", found[-1])
    alike = [code for name, code in bare.items() if same_language(name, language)]
    return alike[-1] if alike else None
