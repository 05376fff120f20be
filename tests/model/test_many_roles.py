"""The work for one adapter does not grow with the number of others."""

import sys

import torch

from marl_llm.config.schema import LoraSettings
from marl_llm.model.backbone import Backbone
from marl_llm.policies.model_info import ModelInfo


def calls_in(work):
    """Counts the functions that `work` enters, which unlike its time is the same on every machine."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events.count("call")


def test_the_twentieth_adapter_costs_what_the_third_does(tiny):
    backbone = Backbone(ModelInfo.load(tiny()), torch.device("cpu"), torch.float32)

    def add_use_and_save(name, trained):
        backbone.add_adapter(name, LoraSettings(), seed=0, overrides={}, trained=trained)
        backbone.activate(name)
        backbone.adapter_files(name)

    costs = [calls_in(lambda n=n: add_use_and_save(str(n), trained=n % 2 == 0)) for n in range(20)]
    assert costs[19] < 1.2 * costs[2]
    for number in range(20):
        assert {p.requires_grad for p in backbone.parameters(str(number)).values()} == {number % 2 == 0}
    assert sum("lora_" in key for key in backbone.model.state_dict()) == 20 * len(backbone.parameters("0"))
