import datetime
import fractions
import pickle
from pathlib import Path

from toolkit import params

SAMPLE = Path(__file__).parent / "samples" / "release1.pickle"


def test_what_the_first_release_pickled_still_opens():
    old = pickle.loads(SAMPLE.read_bytes())
    assert old["call"].Override("numerator=4").denominator == 8
    assert old["typed"].Instantiate() == datetime.timedelta(hours=2, minutes=2)
    assert old["plain"].open.Instantiate()("one two three") == "one [...]"
    assert old["origins"][-1].value == 3
    assert old["registry"].build("fraction", 1, 2) == fractions.Fraction(1, 2)


def test_a_fresh_process_opens_it_without_importing_the_toolkit_first(python):
    code = f"import pickle; print(pickle.load(open({str(SAMPLE)!r}, 'rb'))['typed'].Instantiate())"
    assert python("-c", code).stdout == "2:02:00\n"


def test_a_pickle_names_no_module_that_may_move(write):
    file = write("a.yaml", "class: textwrap.shorten\ntext: no\nwidth: ${.x}\nx: ???")
    tree = params.load(file)
    data = pickle.dumps([tree, tree.Origins("text")], protocol=0)
    modules = {line[line.index(b"toolkit.") :] for line in data.split() if b"toolkit." in line}
    stable = ["", "._code", "._origins", "._placeholder", "._ref", "._values"]
    assert modules == {f"toolkit.params{name}".encode() for name in stable}
    assert pickle.loads(data)[0] == tree
