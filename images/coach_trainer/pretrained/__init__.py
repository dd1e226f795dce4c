"""Loads base weights, adapts them with LoRA, and runs their frozen layers in int8."""
