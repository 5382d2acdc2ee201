"""The options of $ESTIMATION, by their effect on the model."""

import itertools
import re

# These choose and tune the estimation method or its output. LIKELIHOOD and -2LL are translated.
_ESTIMATION_OPTIONS = """
    ABORT NOABORT NOHABORT ATOL AUTO BAYES BAYES_PHI_STORE CALPHA NOCENTERING CHAIN CINTERVAL
    CITER CLOCKSEED CNSAMP CONDITIONAL CONSTRAIN CTYPE DELIM DERCONT DF DFS DIRECT EONLY
    ETABARCHECK NOETABARCHECK ETADER ETASAMPLES ETASTYPE FAST FILE FNLETA FO NOFO FORMAT
    FPARAFILE GRD GRDQ GRID HYBRID IACCEPT IACCEPTL IKAPPA IMP IMPMAP INTERACTION NOINTERACTION
    ISAMPEND ISAMPLE ISAMPLE_M1A ISAMPLE_M1B ISAMPLE_M2 ISAMPLE_M3 ISCALE_MAX ISCALE_MIN ITS KAPPA
    KNUTHSUMOFF LAPLACE LAPLACIAN NOLAPLACE NOLAPLACIAN LEVCENTER LEVWT LIKELIHOOD -2LL
    -2LLIKELIHOOD -2LOGLIKELIHOOD LNTWOPI MADAPT MAPCOV MAPINTER MAPITERS MASSRESET MAXEVALS MCETA
    METHOD MSFO MSFOUTPUT MUM NBURN NITER NOCOV NOLABEL NONINFETA NOPRIOR NOSUB NOTITLE NSAMPLE
    NSIGDIGITS NUMDER NUMERICAL NONUMERICAL NUTS_BASE NUTS_DELTA NUTS_EPARAM NUTS_GAMMA NUTS_INIT
    NUTS_MASS NUTS_MAXDEPTH NUTS_OPARAM NUTS_REG NUTS_SPARAM NUTS_STEPINTER NUTS_STEPITER
    NUTS_TERM NUTS_TEST NUTS_TRANSFORM OACCEPT OLNTWOPI OMEGABOUNDTEST NOOMEGABOUNDTEST OMITTED
    OPTMAP ORDER OSAMPLE_M1 OSAMPLE_M2 OSAMPLE_M3 PACCEPT PARAFILE PARAFPRINT PHITYPE POSTHOC
    NOPOSTHOC PREDICTION PRINT PRIORC PSAMPLE_M1 PSAMPLE_M2 PSAMPLE_M3 PSCALE_MAX PSCALE_MIN
    RANMETHOD REPEAT1 REPEAT2 NOREPEAT1 NOREPEAT2 SADDLE_HESS SADDLE_RESET SAEM SEED SELECT
    SIGDIGITS SIGLO SIGMABOUNDTEST NOSIGMABOUNDTEST SLOW NOSLOW SORT NOSORT STDOBJ STIELTJES TBLN
    THETABOUNDTEST NOTHETABOUNDTEST THIN ZERO NOTBT NOOBT NOSBT
""".split()  # noqa: SIM905
_PRIOR_OPTIONS = ("TTDF", "OLKJDF", "OVARF", "SLKJDF", "SVARF")
# At 0, their default, these add no prior and leave the data and the parameters as they are.
_OFF_BY_DEFAULT = ("TPU", "BOOTDATA", "BIONLY")
_FILE_OPTION = re.compile(
    r"""(?i)\b(MSFO?|FILE|FORMAT|DELIM)\b\s*=?\s*("[^"]*"|'[^']*'|,?[^\s,]*)"""
)
_OPTION = re.compile(
    r"""(-2L\w*|[A-Z]\w*)(?:(?:\s*=\s*|\s*(?=[\d(]))(\([^)]*\)|"[^"]*"|'[^']*'|[^\s,]+))?"""
)


def _parse_options(text: str) -> dict[str, str]:
    """Keys are in upper case, as are the values other than file names and formats."""
    files = {key.upper(): value.strip("\"'") for key, value in _FILE_OPTION.findall(text)}
    return dict(_OPTION.findall(_FILE_OPTION.sub("", text).upper())) | files


def find_unknown_options(texts: list[str]) -> list[str]:
    """The options in the records' `texts` that are neither translated nor known to be harmless."""
    return [
        key
        for text in texts
        for key, value in _parse_options(text).items()
        if not any(option.startswith(key) for option in _ESTIMATION_OPTIONS)
        and key not in _PRIOR_OPTIONS
        and not (key in _OFF_BY_DEFAULT and re.fullmatch(r"0\.?0*", value))
    ]


def read_final_options(texts: list[str]) -> dict[str, str]:
    """The options of the last estimation step, which inherits those of earlier steps."""
    final: dict[str, str] = {}
    for options in map(_parse_options, texts):
        for name, key in itertools.product(("METHOD", "MAXEVALS", "NOPRIOR"), list(options)):
            if len(key) >= 3 and name.startswith(key):
                options[name] = options[key]
        if final.get("METHOD") == "CHAIN" and "METHOD" in options:
            final.pop("FILE", None)  # that file holds initial values
        if options.get("METHOD") in ("BAYES", "NUTS") and options.get("AUTO", "0") != "0":
            final["NOPRIOR"] = "0"
        final |= options
    return final
