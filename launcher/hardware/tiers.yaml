# Hugging Face's hardware tiers. The cards are in trainer/planning/cards.yaml, and so is the scale of the cost rank.
cpu-basic: {cores: 2, host_gb: 16, cost: 0.02}
cpu-upgrade: {cores: 8, host_gb: 32, cost: 0.08}
t4-small: {card: t4, count: 1, cores: 4, host_gb: 15, cost: 1}
t4-medium: {card: t4, count: 1, cores: 8, host_gb: 30, cost: 1.5}
l4x1: {card: l4, count: 1, cores: 8, host_gb: 30, cost: 2}
l4x4: {card: l4, count: 4, cores: 48, host_gb: 186, cost: 9.5}
a10g-small: {card: a10g, count: 1, cores: 4, host_gb: 15, cost: 2.5}
a10g-large: {card: a10g, count: 1, cores: 12, host_gb: 46, cost: 3.75}
a100-large: {card: a100-80gb, count: 1, cores: 12, host_gb: 142, cost: 6.25}
