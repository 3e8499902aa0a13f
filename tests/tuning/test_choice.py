"""The rules of the last steps, on made-up timings and scores."""

from toolkit.backends import BACKENDS
from toolkit.hardware import Layout, detect
from toolkit.measure.results import Percentiles
from toolkit.measure.statistics import Estimate
from toolkit.tuning.choice import choose
from toolkit.tuning.gate import Score
from toolkit.tuning.search import int8_target
from toolkit.tuning.settings import Goal, Setting, Timing
from toolkit.tuning.trials import Trial

RUNTIME = BACKENDS["onnxruntime"]


def timing(trial, speed, p99=1.0, batch=1):
    setting = Setting(trial, RUNTIME, Layout(1, 1), batch)
    return Timing(setting, Percentiles(p99, p99, p99), speed, Estimate(speed, speed, speed))


class Course:
    """Both track and judge. Pruning more is faster, and only some trials can be confirmed."""

    backends = (RUNTIME,)

    def __init__(self, sound):
        self.sound, self.looks = sound, []

    def time_trials(self, *_):
        pass

    explore = time_trials

    def of(self, trial):
        return [timing(trial, 1 + (trial.prune or 0))]

    def confirm(self, trial, _):
        self.looks.append(trial.prune)
        return trial.prune in self.sound


def chosen(sound):
    trials = [Trial("float")] + [
        Trial("pruned", prune=n / 10, search=Score(100, 100 - n, 100, Estimate(n, 0, 9), 100 - n))
        for n in range(1, 8)
    ]
    trials[-1].refusal = "The search refused it."
    course = Course(sound)
    return choose(trials, course, course, Goal("latency", None)).setting.trial.prune, course.looks


def test_the_fastest_that_is_confirmed_wins():
    assert chosen(sound={0.7, 0.5, 0.4}) == (0.5, [0.6, 0.5])


def test_the_last_look_goes_to_the_safest_and_then_float_wins():
    assert chosen(sound=set()) == (None, [0.6, 0.5, 0.4, 0.1])


def test_the_most_work_within_the_limit_or_else_the_nearest_to_it():
    timings = [timing(None, 1, 10), timing(None, 2, 20, batch=4), timing(None, 3, 40, batch=16)]
    found = [Goal("throughput", limit).best(timings).setting.batch for limit in (None, 25, 5)]
    assert found == [16, 4, 1]


def test_weights_are_8_bits_only_if_both_cpus_can_sum_them():
    old, new = detect("zen3"), detect("zen4")
    pairs = [(old, new), (new, old), (new, new)]
    assert [int8_target(*pair).suits(old.features) for pair in pairs] == [True, True, False]
