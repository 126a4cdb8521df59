"""Mixture-of-experts (MoE) layers. `layout` finds them in any family, and `experts` runs them."""
