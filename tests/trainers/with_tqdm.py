import time

from tqdm import tqdm

for _ in tqdm(range(3), desc="Loading images"):
    time.sleep(0.11)
for epoch in range(1, 3):
    bar = tqdm(range(5), desc=f"Epoch {epoch}/2")
    for batch in bar:
        time.sleep(0.11)
        bar.set_postfix(loss=1 / (5 * epoch + batch))
    for _ in tqdm(range(7), desc="Validation", leave=False):
        time.sleep(0.11)
