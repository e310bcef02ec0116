"""The twelve algorithms, and the mixins that connect them to the guards and the fast path."""
