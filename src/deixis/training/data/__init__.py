"""From datasets to batches: splits, prompts, augmentation and targets."""

from deixis.training.data.sources import gather as gather
