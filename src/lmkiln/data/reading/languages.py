"""Language codes: in the names of sources, and as published models spell them."""

import re
from collections.abc import Iterable
from pathlib import Path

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
_THREE_LETTERS = dict(pair.split(":") for pair in (_ISO + _NLLB).split())
_PREFIX = re.compile(r"([a-z]{2,3}(?:[_-][A-Za-z]{2,4})?)=(.+)", re.DOTALL)
_COMPRESSED = re.compile(r"\.(gz|zst|zstd|xz|bz2)$", re.IGNORECASE)


def is_language(code: str) -> bool:
    """Tells whether this is a two-letter code of ISO 639."""
    return code in _THREE_LETTERS


def split_language(source: str) -> tuple[str | None, str]:
    """Splits a source such as `hi=FILE` into its language and its file. Any other source has no language."""
    match = _PREFIX.fullmatch(source)
    return (match[1], match[2]) if match and not Path(source).exists() else (None, source)


def language_of(file_name: str) -> str | None:
    """Returns the language in a name such as train.hi, train.hi.gz or train.hi.txt."""
    _, dot, ending = _COMPRESSED.sub("", file_name).removesuffix(".txt").rpartition(".")
    return ending if dot and is_language(ending) else None


def own_code(language: str, codes: Iterable[str]) -> str | None:
    """Returns the one of a model's codes, such as hi_IN, hin_Deva or >>hin<<, that stands for this language."""
    bare = {code.strip("<>_").removeprefix("2"): code for code in sorted(codes, reverse=True)}
    for wanted in (language, _THREE_LETTERS.get(language)):
        if found := [code for name, code in bare.items() if wanted in (name, name.partition("_")[0])]:
            return bare.get(wanted or "", found[-1])
    return None
