"""The labels of the tasks that do not generate: classes, their weights, entity spans, and windows over long texts."""
