"""Each command's options."""

from iwae_dist.config import MAX_EVAL_K
from iwae_dist.options import Parser
from iwae_dist.presets import DEFAULT_PRESET, list_presets, resolve_config

COMMANDS = {
    "train": "train a model, or resume the run in --out",
    "grid": "train every combination of settings, sharing the runs among the processes",
    "evaluate": "estimate a model's log-likelihood",
    "bdmc": "bracket the likelihood of the model's own samples, and give each estimator's error",
    "sample": "sample examples from the model",
    "reconstruct": "decode a posterior sample for each example",
    "interpolate": "decode lines in the latent space between pairs of examples",
    "impute": "impute missing or masked values",
    "encode": "write each example's posterior mean",
    "report": "compare runs in a page, a table or a W&B Report",
    "sync": "upload run directories to wandb, from any machine",
}
DATA_OPTIONS = ("data.name", "data.root", "data.mirror", "data.path", "data.test_path", "data.binarize")
DEFAULT_COUNTS = {"sample": 64, "reconstruct": 32, "interpolate": 8}
DEFAULT_K = {"reconstruct": 100, "encode": 100}
SYNC_TIMEOUT_SECONDS = 120


def parse_count(text: str | int) -> int:
    if not 1 <= int(text) <= MAX_EVAL_K:
        raise TypeError(f"must be between 1 and {MAX_EVAL_K}, not {text}")
    return int(text)


def parse_auto_count(text: str | int) -> str | int:
    return text if text == "auto" else parse_count(text)


def format_help() -> str:
    lines = ["usage: iwae-dist COMMAND [options]", "", "Train and use importance weighted autoencoders.", ""]
    return "\n".join([*lines, *(f"  {name:12} {text}" for name, text in COMMANDS.items())])


def build_parser(command: str) -> Parser:
    parser = Parser(prog=f"iwae-dist {command}", description=COMMANDS[command], allow_abbrev=False)
    if command == "grid":
        text = "a setting or `config`, and its values; repeatable; a list goes in brackets"
        parser.add_argument("--param", action="append", required=True, metavar="KEY=V1,V2", help=text)
        text = "runs that share a device, as far as memory allows (auto: up to 16 on a GPU, 1 on the CPU)"
        parser.add_argument("--runs_per_device", type=parse_auto_count, default="auto", metavar="auto|N", help=text)
    if command in ("train", "grid"):
        parser.usage = (
            f"%(prog)s [--config NAME_OR_FILE] {'--param KEY=V1,V2 --out DIR ' * (command == 'grid')}[options]"
        )
        parser.epilog = (
            f"An option overrides the config. Values in brackets are those of the default preset, {DEFAULT_PRESET}. "
            "A YAML file starts from the preset that its `extends` names, or else from `reference`."
        )
        parser.add_argument(
            "--config", metavar="NAME_OR_FILE", help=f"a YAML file or a preset: {', '.join(list_presets())}"
        )
        parser.add_settings("", defaults=resolve_config())
    elif command in ("report", "sync"):
        parser.add_argument("runs", nargs="+", metavar="DIR", help="a run directory, or a grid's")
        text = f"for each run's upload ({SYNC_TIMEOUT_SECONDS})"
        parser.add_argument("--timeout", type=parse_count, default=SYNC_TIMEOUT_SECONDS, metavar="SECONDS", help=text)
        if command == "report":
            parser.add_argument(
                "--out", metavar="FILE", help=".html, .csv, .md, .tex or .pdf (report.html, unless --publish is given)"
            )
            parser.add_argument("--publish", action="store_true", help="sync the runs and build a W&B Report")
    else:
        _add_model_options(parser, command)
    return parser


def _add_model_options(parser: Parser, command: str) -> None:
    parser.usage = f"%(prog)s CHECKPOINT {'--out FILE ' * (command not in ('evaluate', 'bdmc'))}[options]"
    parser.add_argument("checkpoint", help="a .safetensors file, a run directory or wandb://entity/project/name:alias")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the noise (0)")
    parser.add_settings("wandb.mode", "model.factory")
    if command not in ("sample", "bdmc"):
        parser.add_settings(*DATA_OPTIONS)
        text = "the rows to read (the model's test set, or all of --data.path)"
        parser.add_argument("--split", choices=["train", "validation", "test", "all"], help=text)
    if command == "evaluate":
        parser.add_settings("eval.method", "data.device_gb")
        parser.add_argument("--scores", metavar="FILE.csv", help="write each example's log-likelihood, in input order")
    if command == "bdmc":
        parser.add_argument("--n", "-n", type=parse_count, default=32, metavar="N", help="examples to sample (32)")
    if command in ("evaluate", "bdmc"):
        parser.add_settings("eval.k", "eval.ais_steps", "train.precision", "train.compile")
        parser.add_argument("--json", action="store_true", help="print the results as JSON, and nothing else")
        return
    parser.add_argument(
        "--out", required=True, metavar="FILE", help="a .png image, an .npy array, or a .csv, .tsv or .parquet table"
    )
    count = DEFAULT_COUNTS.get(command)
    text = f"how many ({count or ('all; 32 in an image' if command == 'impute' else 'all')})"
    parser.add_argument("--n", "-n", type=parse_count, default=count, metavar="N", help=text)
    if command == "impute":
        parser.add_argument("--k", type=parse_count, metavar="N", help="importance samples (32; 200 for a table)")
        text = "tables: write this many sampled tables, numbered, in place of one table of means"
        parser.add_argument("--num_imputations", type=parse_count, metavar="M", help=text)
    if k := DEFAULT_K.get(command):
        parser.add_argument("--k", type=parse_count, default=k, metavar="N", help=f"importance samples ({k})")
    if command == "interpolate":
        parser.add_argument("--steps", type=parse_count, default=12, metavar="N", help="points on each line (12)")
    if command == "impute":
        text = "top, bottom, left, right, random, or an .npy, true where hidden (the missing values, or else bottom)"
        parser.add_argument("--mask", help=text)
    if command == "encode":
        parser.add_argument("--index_out", metavar="FILE.csv", help="write each output row's source and split")
