"""Call one method on one sample and return typed results. The entry point is `evaluator.evaluate_method`."""
