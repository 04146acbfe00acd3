"""The executor's answers beside GQA's, on the questions that have both a program and a scene graph.

python -m benchmarks.executor QUESTIONS SCENE_GRAPHS
"""

import sys
from pathlib import Path

from counterlens.datasets.gqa import parse_gqa_graph, parse_gqa_program
from counterlens.datasets.tables import read_json
from counterlens.errors import ProgramError
from counterlens.execution.scene_graph_backend import execute_program
from counterlens.programs.schema import format_program


def main():
    questions, graphs = (read_json(Path(name)) for name in sys.argv[1:])
    rows = [row for row in questions.values() if row["imageId"] in graphs]
    agreement_count = 0
    for row in rows:
        program = parse_gqa_program(row)
        try:
            answer = execute_program(program, parse_gqa_graph(graphs[row["imageId"]]))
        except ProgramError as error:
            answer = f"error: {error}"
        agreement_count += answer == row["answer"]
        if answer != row["answer"]:
            print(f"{row['imageId']} {row['question']}\n  {format_program(program)}")
            print(f"  expected: {row['answer']}; actual: {answer}")
    print(f"{agreement_count} of {len(rows)} agree")


if __name__ == "__main__":
    main()
