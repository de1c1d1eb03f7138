"""Times Fusewright beside its peers and prints each measured figure beside its target."""

import argparse

import torch

from benchmarks import publish
from benchmarks.harness import Settings, keep_freed_memory
from benchmarks.report import Report, describe_conditions, describe_hardware
from benchmarks.suites import (
    attention,
    bodies,
    cnns,
    cold,
    compiling,
    cores,
    distributed,
    divergence,
    encode,
    few_rows,
    footprint,
    fusion,
    generation,
    machine,
    matmul,
    models,
    padding,
    precision,
    quantised,
    recurrent,
    scaling,
    serving,
    standalone,
    sweep,
    training,
    untuned,
    warm,
)
from benchmarks.suites.engine import generator, lookup, soak, speech, translation, users
from benchmarks.suites.http import chatting, embedding, soaking, starting
from fusewright.llvm.target import host_target

SUITES = {
    "machine": machine,
    "fusion": fusion,
    "matmul": matmul,
    "precision": precision,
    "attention": attention,
    "sweep": sweep,
    "models": models,
    "cores": cores,
    "scaling": scaling,
    "training": training,
    "cold": cold,
    "warm": warm,
    "compiling": compiling,
    "footprint": footprint,
    "serving": serving,
    "standalone": standalone,
    "untuned": untuned,
    "cnns": cnns,
    "quantised": quantised,
    "padding": padding,
    "encode": encode,
    "divergence": divergence,
    "few_rows": few_rows,
    "generation": generation,
    "generator": generator,
    "users": users,
    "lookup": lookup,
    "soak": soak,
    "translation": translation,
    "speech": speech,
    "http_chat": chatting,
    "http_embeddings": embedding,
    "http_start": starting,
    "http_soak": soaking,
    "recurrent": recurrent,
    "bodies": bodies,
    "distributed": distributed,
}


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments():
    listing = [f"  {name:<10} {', '.join(suite.CONTENDERS)}" for name, suite in SUITES.items()]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["suites and their contenders:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="+", choices=[*SUITES, "all"], metavar="suite", help="or 'all'")
    parser.add_argument("--only", default="", metavar="SUBSTRING", help="run the cases whose name has this")
    parser.add_argument("--contenders", type=lambda text: text.split(","), metavar="A,B", help="who runs")
    parser.add_argument("--rounds", type=positive, metavar="N", help="turns that each contender gets")
    parser.add_argument("--threads", type=positive, metavar="N", help="for everyone; default: PyTorch's")
    parser.add_argument("--publish", action="store_true", help="store the results, and rewrite the docs' figures")
    arguments = parser.parse_args()
    if arguments.publish and arguments.contenders:
        parser.error("published results must have every peer, so --publish takes no --contenders")
    if arguments.publish and publish.obstacle():
        parser.error(publish.obstacle())
    if "all" in arguments.suites:
        arguments.suites = list(SUITES)
    known = {name for suite in arguments.suites for name in SUITES[suite].CONTENDERS}
    if unknown := set(arguments.contenders or ()) - known:
        parser.error(f"unknown contenders {sorted(unknown)}; the known ones are {sorted(known)}")
    return arguments


def main():
    arguments = parse_arguments()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    keep_freed_memory()
    commit = publish.checkout_commit()
    settings = Settings(arguments.only, arguments.contenders, arguments.rounds)
    print(f"{describe_hardware()} ({host_target().cpu})\n{describe_conditions()}", flush=True)
    for name in arguments.suites:
        report = Report()
        torch.manual_seed(0)
        try:
            with torch.no_grad():
                SUITES[name].run(settings, report)
        finally:
            # A failure late in a long run should not cost the rows already measured.
            print(f"\n{report.markdown()}")
        if arguments.publish and report.tables:
            results = report.results(_command(name, arguments), describe_conditions())
            publish.store(host_target().cpu, describe_hardware(), name, results, commit)
            publish.write_docs()


def _command(suite, arguments):
    options = (f"--{name} {value}" for name in ("only", "rounds", "threads") if (value := getattr(arguments, name)))
    return " ".join(["python -m benchmarks", suite, *options])


if __name__ == "__main__":
    main()
