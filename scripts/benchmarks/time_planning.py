"""Times `inspect` and `plan` on a model, and on ten copies of it in one graph.

python scripts/benchmarks/time_planning.py MODEL
"""

import argparse
import tempfile
import time
from pathlib import Path

import towers
from towers.compat.tensorflow.registry import GraphDef
from towers.placement.read.model_file import read_model


def copies(graph: GraphDef, count: int) -> GraphDef:
    combined = GraphDef(library=graph.library, versions=graph.versions)
    for prefix in (f"copy{index}/" for index in range(count)):
        for original in graph.node:
            node = combined.node.add()
            node.CopyFrom(original)
            node.name = prefix + node.name
            node.input[:] = [f"^{prefix}{name[1:]}" if name[0] == "^" else prefix + name for name in node.input]
            if "_class" in node.attr:
                groups = node.attr["_class"].list.s
                groups[:] = [group.replace(b"loc:@", f"loc:@{prefix}".encode()) for group in groups]
    return combined


def main(model: str) -> None:
    graph = read_model(model).graphs[0]
    inspect, plan = towers.inspect, towers.plan
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "graph.pb")
        for count in (1, 10):
            file.write_bytes(copies(graph, count).SerializeToString())
            start = time.process_time()
            nodes = inspect(file).nodes
            middle = time.process_time()
            plan(file, gpus=2)
            print(f"{nodes:,} nodes: inspect {middle - start:.2f} s, plan {time.process_time() - middle:.2f} s of CPU")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="any model that `towers inspect` reads")
    main(parser.parse_args().model)
