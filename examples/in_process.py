"""All three kinds of question about one screenshot, with no server: python examples/in_process.py"""

import onelook
from onelook import Choice, Noul, Score
from onelook.demo.screens import Screen

screenshot = Screen(seed=7, dark=True, banner="error", dialog=True, switch=True, checkbox=True, progress=2).draw()

with onelook.load("demo") as engine:  # onelook.load() gives Cua-S1
    print(engine.info.notice)
    response = engine.decide(
        state=screenshot,  # a PIL image, or onelook.Image("shot.png")
        questions={
            "banner": Choice(instructions="What kind of banner is shown?", criteria=["Success", "Warning", "Error"]),
            "blocked": Noul(instructions="Is a dialog open?"),
            "upload": Score(
                instructions="How far along is the upload?",
                criteria=["Not started", "Under half", "Over half", "Done"],
            ),
        },
    )

print(f"banner: {response.choices['banner'].choice}")
print(f"blocked: {response.nouls['blocked'].noul:.0%}")
print(f"upload: {response.scores['upload'].score:.1f} of 3")
print(f"computed {response.usage.x_computed_tokens} of {response.usage.input_tokens} tokens")
