"""The check that a program covers its question."""

import pytest

from counterlens.agents.planner.coverage import find_coverage_error
from counterlens.datasets.gqa import parse_gqa_program
from counterlens.datasets.tables import read_json
from counterlens.programs.parser import parse_program


@pytest.mark.parametrize(
    ("question", "program", "expected"),
    [
        ("How many people are not skiing?", "Find(person) Filter(skiing) Count()", 'negation "not"'),
        ("Who isn't wearing a hat?", "Find(hat) Relate(person, wearing, subject) Query(name)", 'negation "not"'),
        ("Are there three dogs?", "Find(dog) Exist()", 'number "three"'),
        ("What is the tall man doing?", "Find(man) Query(activity)", 'modifier "tall"'),
        ("What color is the car on the right?", "Find(car) Query(color)", 'modifier "right"'),
        ("Is a red cup on the red mat?", "Find(mat) Filter(red) Relate(cup, on, subject) Exist()", 'modifier "red"'),
        ("Is the big dog black or white?", "Find(dog) Choose(black, white)", 'modifier "big"'),
        ("Is the man facing left or right?", "Find(man) Choose(left, right)", 'word "facing"'),
        ("Is there a cat under the bed?", "Find(bed) Relate(cat, on, subject) Exist()", 'word "under"'),
        ("Is there a cat with a hat?", "Find(cat) Exist()", 'object "hat"'),
        ("What color is the bird?", "Find(bird) Query(name)", 'word "color"'),
        ("Is this tea, milk or juice?", "Find(thing) Choose(tea, juice)", 'object "milk"'),
        ("Is there a dog in the second photo?", "Find(dog) Exist()", 'reference to "image 2"'),
        ("Is there a dog?", "Find(cat) Exist()", 'uses "cat"'),
        ("Are there three dogs?", "Find(three dogs) Exist()", 'uses "three dogs"'),
        ("How many kinds of fruit are there?", "Find(fruit) Count()", 'word "kinds"'),
        ("Is there a dog by?", "Find(dog) Relate(dog, by, object) Exist()", 'uses "dog"'),
        ("What color is there?", "Find(there) Query(color)", 'uses "there"'),
        ("What color is the other dog?", "Find(dog) Query(color)", '"the other dog" refers to'),
        ("How much more is tea than milk?", "ReadNumber(tea) ReadNumber(tea) Subtract()", "both operands"),
        ("What is the price per person?", "ReadNumber(price) Number(person) Divide()", '"person" for a number'),
        ("What do 2 pens and 3 hats cost?", "Number(2) ReadNumber(pens) Multiply()", 'number "3"'),
    ],
)
def test_incomplete_program_is_rejected_with_its_cause(question, program, expected):
    assert expected in find_coverage_error(parse_program(program), question)


@pytest.mark.parametrize(
    ("question", "program"),
    [
        ("Could you please tell me how many people you can see?", "Find(person) Count()"),
        ("waht colr is teh blankrt", "Find(blanket) Query(color)"),
        ("The sofa is wooden, isn't it?", "Find(couch) Verify(wood)"),
        ("How tall is the tree, short or tall?", "Find(tree) Choose(short, tall)"),
        ("Who wears a hat?", "Find(hat) Relate(person, wearing, subject) Query(name)"),
        ("Count the wine glasses.", "Find(wine glass) Count()"),
        ("Are there no dogs?", "Find(dog) Count() Number(0) Compare(equal)"),
        ("What was the revenue of Spain in 2016?", "ReadNumber(spain)"),
    ],
)
def test_complete_program_is_accepted(question, program):
    assert find_coverage_error(parse_program(program), question) == ""


def test_annotated_gqa_programs_are_accepted(data_directory):
    rows = read_json(data_directory / "gqa-val" / "val_program_questions.json").values()
    examples = [(parse_gqa_program(row), row["question"]) for row in rows]
    # A final relation omits its entity's modifiers in GQA, and `plan_sentence` restores them.
    errors = [find_coverage_error(*example) for example in examples if "role" not in example[0][-1].signature.args]
    assert sum(map(bool, errors)) < 0.02 * len(errors)
