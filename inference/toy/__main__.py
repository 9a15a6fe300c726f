"""Run both experiments: `python -m inference.toy`."""

from inference.toy import outliers, ridge

if __name__ == "__main__":
    ridge.main()
    outliers.main()
