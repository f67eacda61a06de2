"""The text on which `--quantize int4` measures a model's activations.

It is short, since every start reads it, and varied, so that few inputs stay idle. Changing it changes the weights.
No benchmark may score on it.
"""

CALIBRATION_TEXT = '''\
Volcanoes form where molten rock rises through the crust, usually along the edges of tectonic plates. In 1815, the \
eruption of Mount Tambora in Indonesia threw so much ash into the atmosphere that crops failed across Europe and North \
America. Today, scientists monitor earthquakes, gas emissions and changes in the shape of the ground, although it is \
still difficult to predict exactly when an eruption will begin.

"You're late," said Tom, without looking up from the engine. "I thought you'd changed your mind."
She dropped her keys on the bench. "I nearly did. Has anyone else seen it?"
He shook his head. Outside, a truck slowed down and then drove on, and they both waited until they could no longer \
hear it.

User: Hi! My laptop gets really slow after an hour. What should I do?
Assistant: Sorry to hear that! Here are a few things to try:

1. **Check the temperature.** If the vents are blocked, the processor will slow itself down.
2. **Close programs** that you aren't using, especially browser tabs.

Would you like more detail on either step?

```python
import json
from collections import Counter


def top_words(path: str, limit: int = 10) -> list[tuple[str, int]]:
    """Return the most common words in a file."""
    counts = Counter()
    with open(path, encoding="utf-8") as f:
        for line in f:
            if not line.strip():
                continue
            counts.update(json.loads(line)["text"].lower().split())
    return counts.most_common(limit)
```

Shares in the company fell 4.7% on Friday after it reported a loss of $230 million for the third quarter. "We have \
been too slow to respond to our customers," the chief executive told investors. The government has promised to review \
the rules, but opposition leaders argued that thousands of workers would lose their jobs before any new law could take \
effect.

Problem: A train travels 180 km in 2.5 hours. How far does it go in 4 hours?
Solution: Its speed is $v = \\frac{180}{2.5} = 72$ km/h, so the distance is $72 \\times 4 = 288$ km. More generally, \
if $f(x) = ax^2 + bx + c$, then the derivative is $f'(x) = 2ax + b$.

Le musée est fermé le lundi, mais on peut se promener dans le jardin. Wir haben \
gestern lange über die neue Wohnung gesprochen. ¿Puedes decirme a qué hora \
empieza la película? Завтра мы поедем к друзьям за город. \
今天下午我们去图书馆看书。然后一起吃晚饭。駅の近くに新しい店ができました。

Honestly, I wasn't expecting much from this game, but my friends and I ended up playing all weekend. The music is \
great and the story kept surprising me. If you liked the first one, you'll probably love it too. My only complaint? \
It's way too short!

```js
async function loadUser(id) {
  const response = await fetch(`/api/users/${id}`);
  if (!response.ok) {
    throw new Error("Request failed: " + response.status);
  }
  return response.json(); // {"name": "Priya", "age": 34, "active": true}
}
```

## Methods

Patients with type 2 diabetes (n = 412) were randomly assigned to either the treatment or a placebo. Insulin is a \
hormone that allows cells to absorb glucose from the blood; when they stop responding to it, the risk of heart disease \
increases. These results suggest that regular exercise may be as effective as medication, but further research is \
needed.

```c
static int find(const struct node *list, size_t n, int key) {
    for (size_t i = 0; i < n; i++) {
        if (list[i].key == key) return i;
    }
    return -1;
}
```

Question: Why do people still read philosophy?
Answer: Because its questions have not gone away. Each generation must decide for itself what it owes to others, what \
counts as knowledge, and how a society ought to be governed. By studying earlier thinkers, students learn to examine \
their own beliefs and to explain them clearly.

He had been walking since dawn, and when at length he came down into the valley the light was already fading. There \
was an inn beside the bridge, where an old woman gave him bread and soup and would take nothing for it. That night he \
dreamed of his mother, who had died when he was a boy.
'''
