"""Train the demo model with Transformers, on one thread and from a fixed seed: python training/train.py FOLDER

The vision tower first learns the facts of a screen by itself. Then the whole model learns to answer. Choosing a letter
is hard to learn in one leap, so heads that are not saved reward each step towards it: knowing the facts at the end of
the image, knowing the answer before the options, and knowing at each label whether it is the right one.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from random import Random
from statistics import fmean
from string import ascii_uppercase

import torch
from network import build, make_steps_cheap, save
from prompts import train_tokenizer
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from examples import FIRST_SEED, GRID, Screens, example, facts
from onelook.demo.questions import TOPICS

Step = Callable[[], tuple[Tensor, dict[str, float]]]


class Trainer:
    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.rng = Random(seed)
        self.screens = Screens(self.rng, FIRST_SEED)
        self.tokenizer = train_tokenizer()
        self.model = build(self.tokenizer)
        make_steps_cheap(self.model)
        width, most_labels = self.model.config.text_config.hidden_size, max(len(topic.labels) for topic in TOPICS)
        sizes = {"seen": len(TOPICS) * most_labels, "known": len(TOPICS) * most_labels, "right": 1}
        sizes["answer"] = self.tokenizer.get_vocab_size()
        self.heads = nn.ModuleDict({name: nn.Linear(width, size) for name, size in sizes.items()})

    def look(self, size: int, fresh: int) -> tuple[list, Tensor]:
        screens, patches = self.screens.take(size, fresh)
        features = self.model.model.visual(patches, grid_thw=torch.tensor([GRID] * size)).pooler_output
        return screens, features.unflatten(0, (size, -1))

    def fact_logits(self, head: str, hidden: Tensor) -> Tensor:
        return self.heads[head](hidden).unflatten(1, (-1, len(TOPICS)))

    def seeing_step(self) -> tuple[Tensor, dict[str, float]]:
        screens, features = self.look(32, fresh=8)
        logits, truth = self.fact_logits("seen", features.mean(1)), facts(screens)
        right = (logits.argmax(1) == truth).float().mean(0).tolist()
        return cross_entropy(logits, truth), {topic.name: share for topic, share in zip(TOPICS, right, strict=True)}

    def read(self, prompts: list[list[int]], features: Tensor) -> Tensor:
        """The decoder's last hidden states. Padding goes on the right, where a causal model cannot see it."""
        core = self.model.model
        ids = nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in prompts], batch_first=True)
        is_image = ids == core.config.image_token_id
        embeddings = core.language_model.embed_tokens(ids).masked_scatter(is_image[..., None], features)
        positions, _ = core.get_rope_index(ids[:1], is_image[:1].long(), torch.tensor([GRID]))
        output = core.language_model(
            inputs_embeds=embeddings, position_ids=positions.expand(-1, len(ids), -1), use_cache=False
        )
        return output.last_hidden_state

    def answering_step(self) -> tuple[Tensor, dict[str, float]]:
        screens, features = self.look(12, fresh=4)
        topics = self.rng.choices(TOPICS, [3, 2, 1, 1, 1.5, 1.5, 2], k=len(screens))
        batch = [example(self.tokenizer, *pair, self.rng) for pair in zip(screens, topics, strict=True)]
        hidden, rows = self.read([each.ids for each in batch], features), range(len(batch))

        logits = self.model.lm_head(hidden[rows, [len(each.ids) - 1 for each in batch]])
        letters = torch.tensor([self.tokenizer.token_to_id(ascii_uppercase[each.right]) for each in batch])
        known = self.fact_logits("known", hidden[:, batch[0].ids.index(self.model.config.vision_end_token_id)])
        answers = self.heads["answer"](hidden[rows, [each.options_at for each in batch]])
        labels = torch.tensor([each.ids[each.label_at(each.right)] for each in batch])
        options = [(row, each, option) for row, each in enumerate(batch) for option in range(each.options)]
        at_labels = hidden[[row for row, _, _ in options], [each.label_at(option) for _, each, option in options]]
        is_right = torch.tensor([[float(option == each.right)] for _, each, option in options])
        losses = {
            "letter": cross_entropy(logits, letters),
            "seen": cross_entropy(self.fact_logits("seen", features.mean(1)), facts(screens)),
            "known": cross_entropy(known, facts(screens)),
            "answer": cross_entropy(answers, labels),
            "right": 2 * binary_cross_entropy_with_logits(self.heads["right"](at_labels), is_right),
        }
        report = {name: loss.item() for name, loss in losses.items()}
        return sum(losses.values()), report | {"accuracy": (logits.argmax(1) == letters).float().mean().item()}


def optimise(step: Step, parameters: Iterable[Tensor], steps: int, rate: float) -> Iterable[None]:
    """Warm up, hold the rate, then let it fall to zero over the last 40%. Reports and yields every 100 steps."""
    parameters = list(parameters)
    optimiser = torch.optim.AdamW(parameters, rate, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda n: min((n + 1) / 50, 1, 2.5 * (1 - n / steps)))
    start, reports = time.monotonic(), defaultdict(list)
    for number in range(1, steps + 1):
        loss, report = step()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1, foreach=True)
        optimiser.step()
        schedule.step()
        for name, value in report.items():
            reports[name].append(value)
        if number % 100 == 0 or number == steps:
            means = "  ".join(f"{name} {fmean(values):.3f}" for name, values in reports.items())
            print(f"{number}/{steps}  {time.monotonic() - start:.0f} s  {means}", flush=True)
            reports.clear()
            yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the model is written, every 100 steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seeing-steps", type=int, default=2000)
    parser.add_argument("--answering-steps", type=int, default=9000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # DeltaNet's decays underflow, and denormals are slow
    trainer = Trainer(args.seed)
    stages = [
        (trainer.seeing_step, trainer.model.model.visual, args.seeing_steps, 1e-3),
        (trainer.answering_step, trainer.model, args.answering_steps, 7e-4),
    ]
    for step, part, steps, rate in stages:
        for _ in optimise(step, [*part.parameters(), *trainer.heads.parameters()], steps, rate):
            save(trainer.model, trainer.tokenizer, args.folder)


if __name__ == "__main__":
    main()
