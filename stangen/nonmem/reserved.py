"""NONMEM's reserved variables and data items, by their effect on the model."""

import re

# Left-hand quantities that change only tables, diagnostics or the numerical method.
_HARMLESS_VARIABLES = re.compile(
    r"MDVRES|NPDE_MODE|DV_L[AO]Q|CDF_LA?|MXSTEP|IMAX|COMRES|NOFIRSTDERCODE|BAYES_EXTRA(_REQUEST)?"
    r"|MFIRST|MSEC|DES_DER|ETASXI\(.*"
)
_TRANSLATED_VARIABLES = re.compile(
    r"F_FLAG|CALLFL|Y(LO|UP)|CT(LO|UP)|PRED_IGNORE_DATA|MTDIFF|(A_0|DADT|P|MIXP|MTIME)\(\d+\)"
)
# The variables of NONMEM's and PREDPP's modules, and the reserved data items.
_RESERVED_VARIABLES = re.compile(
    r"MTIME|[TX]SCALE|I_SS|ISSMOD|F[0O]|RPT(I|O|ON)|PRDFL|COM|COMACT|COMSAV|A_U|A_[0U]FLG"
    r"|CORRL2|SKIP_|ADDL_(ACTUAL|TIME|TIMEDIFF)|IERPRDU?|I_REC|PASSRC|NEWIND|NEWL2|ICALL|DOSTIM"
    r"|DOSREC|TSTATE|MIX(NUM|EST)|MDVI[123]|PRED_IGNORE_DATA_TEST|PR_Y|PR_CT|[CD]?CTLW"
    r"|ID|DV|MDV|EVID|AMT|RATE|SS|II|ADDL|CMT|TIME"
)
_UNTRANSLATED_ITEMS = re.compile(
    r"CONT|CALL|L1|RAW_|MRG_|RPT_|REPL_|XVID[1-5]|[TX]SCALE|Y(LO|UP)|CT(LO|UP)|F_FLAG"
)


def is_harmless_variable(name: str) -> bool:
    return bool(_HARMLESS_VARIABLES.fullmatch(name))


def is_assignable(name: str, declarations: str) -> bool:
    """Whether an assignment to `name` is translated or harmless. `declarations` is $ABBR's text."""
    if is_harmless_variable(name) or _TRANSLATED_VARIABLES.fullmatch(name):
        return True
    stem, _, subscript = name.removesuffix(")").partition("(")
    if _RESERVED_VARIABLES.fullmatch(stem):
        return False
    # An array that the control stream does not declare is NONMEM's own.
    is_declared = re.search(rf"\b{stem}\s*\(", declarations) and stem not in ("THETA", "ETA", "EPS")
    return not subscript or bool(is_declared and subscript.isdigit())


def is_untranslated_item(label: str) -> bool:
    return bool(_UNTRANSLATED_ITEMS.fullmatch(label))
