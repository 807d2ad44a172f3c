"""Which sequences an epoch has, and in what order."""

from toolkit.datasets._order._order import Inherited, Order, OrderOption, Shard

__all__ = ["Inherited", "Order", "OrderOption", "Shard"]
