"""`winnow evaluate`"""

from pathlib import Path
from typing import Annotated

import typer

from winnow.commands.shared import (
    DEFAULT_MODEL,
    LEAST_BUDGET,
    Model,
    Server,
    connected_if_given,
    read_text,
)
from winnow.errors import InvalidArgumentError

BUDGETS = [256, 512, 1024, 2048]


def _choices(option: str, given: list[str] | None, known: tuple[str, ...]) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for name in given or known))
    if unknown := [name for name in names if name not in known]:
        raise InvalidArgumentError(
            f"{option} is {unknown[0]!r}, and must be one of {', '.join(known)}"
        )
    return names


def evaluate(
    model: Model = DEFAULT_MODEL,
    text: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="A UTF-8 file. May be repeated. The default is Python's manual.",
        ),
    ] = None,
    questions: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="JSON Lines or CSV, with a question and an answer in each record. "
            "They are asked about the whole of the texts, in place of the other tasks.",
        ),
    ] = None,
    context: Annotated[
        int, typer.Option(min=256, help="How many of each text's tokens to run.")
    ] = 8192,
    steps: Annotated[
        int, typer.Option(min=1, help="How many of those, the last, are sparse steps.")
    ] = 256,
    passkeys: Annotated[int, typer.Option(min=0, help="How many codes to plant and ask for.")] = 32,
    codes: Annotated[
        int, typer.Option(min=0, help="How many to ask for in each context of nothing but codes.")
    ] = 32,
    generate: Annotated[
        int, typer.Option(min=0, help="How many greedy tokens to continue each text with.")
    ] = 0,
    budget: Annotated[
        list[int], typer.Option(min=LEAST_BUDGET, help="In tokens. May be repeated.")
    ] = BUDGETS,
    selector: Annotated[
        list[str] | None,
        typer.Option(help="sketch, mean, min_max or recent. May be repeated. The default is all."),
    ] = None,
    method: Annotated[
        list[str] | None,
        typer.Option(help="For sketch: sample or blocks. May be repeated. The default is both."),
    ] = None,
    mass: Annotated[
        float, typer.Option(help="Also stop blocks at this share of the mass. 0 for no such runs.")
    ] = 0.95,
    prefill: Annotated[
        list[float] | None,
        typer.Option(help="Also read the prompt sparsely, with this mass. May be repeated."),
    ] = None,
    fp8: Annotated[
        bool, typer.Option(help="Store k and v as FP8, in all runs but the dense reference.")
    ] = False,
    float32: Annotated[
        bool, typer.Option(help="Run the model in float32 on a GPU too, as on the CPU.")
    ] = False,
    output: Annotated[
        Path, typer.Option(file_okay=False, help="A folder for the tables, the JSON and the plot.")
    ] = Path("evaluation"),
    server: Server = None,
) -> None:
    """Measure a model's quality against the bytes that each selector and budget reads."""
    from winnow.commands import models
    from winnow.commands.evaluation import question_files, report, tasks, trials
    from winnow.commands.evaluation import questions as asking
    from winnow.commands.evaluation.probe import METHODS, SELECTORS, Setting

    selectors = _choices("--selector", selector, SELECTORS)
    methods = _choices("--method", method, METHODS)
    if not 0 <= mass < 1:
        raise InvalidArgumentError(f"--mass is {mass}, and must be from 0 to below 1")
    budgets = sorted(set(budget))
    settings = [Setting("dense", fp8=True)] if fp8 else []
    for name in selectors:
        for how in methods if name == "sketch" else ["blocks"]:
            settings += [Setting(name, size, fp8=fp8, method=how) for size in budgets]
    if mass and "sketch" in selectors and "blocks" in methods:
        settings += [Setting("sketch", size, mass, fp8) for size in budgets]
    for share in dict.fromkeys(prefill or []):
        if not 0 < share < 1:
            raise InvalidArgumentError(f"--prefill is {share}, and must be above 0 and below 1")
        settings.append(Setting("prefill", mass=share, fp8=fp8))
    contents = {str(path): read_text(path) for path in text or []} or {
        "Python's manual": read_text(None)
    }
    if questions is not None and not text:
        raise InvalidArgumentError("--questions needs the --text that they are about")
    asked = None if questions is None else question_files.read_questions(questions)
    output.mkdir(parents=True, exist_ok=True)

    tokenizer, network = models.load(model, float32=float32)
    about: dict[str, object] = {"model": model}
    if asked is not None:
        with connected_if_given(server) as client:
            about["device"] = models.device_name(network, client)
            rows = asking.ask(
                network, tokenizer, client, "\n\n".join(contents.values()), asked, settings
            )
        print(asking.write(output, about, asked, rows))
        print(f"\nWrote questions.md and questions.json, which has each reply, in {output}")
        return

    if context > (longest := models.longest_context(network)):
        raise InvalidArgumentError(f"--context is {context}, and the model's limit is {longest}")
    ids = {name: tokenizer(words, verbose=False).input_ids for name, words in contents.items()}
    work = [tasks.text_task(name, tokens, context, steps) for name, tokens in ids.items()]
    work += tasks.passkey_tasks(tokenizer, list(ids.values()), context, passkeys)
    work += [tasks.code_task(name, tokenizer, context, codes) for name in tasks.CODES if codes > 0]

    with connected_if_given(server) as client:
        about |= {"device": models.device_name(network, client), "context": context, "steps": steps}
        results = trials.run_trials(network, client, work, settings, generate)
    print(report.write(output, about, [report.summarize(*pair) for pair in results.items()]))
    print(f"\nWrote quality.md, quality.json and quality.png in {output}")
