"""Replies and gold answers, with the verdict that a person would give. ` ¦ ` separates columns."""

# ruff: noqa: RUF001

import pytest

from marl_llm.grading import canonical_answer, grade_math
from marl_llm.grading.math import grade as maths
from marl_llm.grading.math.answers import final_answer, numeric_value

# An answer, a piece of it, and the same answer in another notation.
PIECES = r"""
7√3 ¦ 3 ¦ \sqrt{147}
7\sqrt{3} ¦ 7 ¦ 7\sqrt3
7*sqrt(3) ¦ 3 ¦ 7\sqrt{3}
7 root 3 ¦ 3 ¦ 7\sqrt{3}
9π ¦ 9 ¦ 9\pi
9 pi ¦ 9 ¦ 9\pi
π/2 ¦ 2 ¦ \frac{\pi}{2}
2^10 ¦ 10 ¦ 1024
2^{10} ¦ 2 ¦ 1024
2**10 ¦ 10 ¦ 1024
5² ¦ 5 ¦ 25
5² ¦ 52 ¦ 25
5 squared ¦ 5 ¦ 25
2 to the power of 10 ¦ 10 ¦ 1024
3/4 ¦ 4 ¦ 0.75
3 / 4 ¦ 3 ¦ 0.75
3 out of 4 ¦ 4 ¦ 0.75
3 fourths ¦ 3 ¦ 0.75
\frac{x}{4} ¦ 4 ¦ 0.25x
\frac{\sqrt{3}}{2} ¦ 2 ¦ \sqrt{3}/2
5! ¦ 5 ¦ 120
3:4 ¦ 4 ¦ 6:8
3 : 4 ¦ 3 ¦ \frac34
3:1 ¦ 3 ¦ 6:2
4:30 ¦ 30 ¦ 04:30
x+2 ¦ 2 ¦ 2+x
x - 2 ¦ 2 ¦ -2+x
2x ¦ 2 ¦ x+x
2ab ¦ 2 ¦ 2ba
5t ¦ 5 ¦ t \cdot 5
3xy ¦ 3 ¦ 3yx
x^2 ¦ 2 ¦ x \cdot x
x**2 ¦ 2 ¦ x^2
3 + 4i ¦ 3 ¦ 4i+3
e^2 ¦ 2 ¦ \exp(2)
ln 2 ¦ 2 ¦ \ln(2)
log(2) ¦ 2 ¦ \ln 2
\sin 30° ¦ 30 ¦ 0.5
|-3| ¦ -3 ¦ 3
(2, 5) ¦ 5 ¦ \left(2,5\right)
[2, 5) ¦ 2 ¦ 2 \le x < 5
(-∞, 3] ¦ 3 ¦ (-\infty,3]
{1, 2} ¦ 2 ¦ 2, 1
x > 5 ¦ 5 ¦ (5,\infty)
x ≤ 5 ¦ 5 ¦ 5 \geq x
x ≠ 5 ¦ 5 ¦ x \neq 5
±3 ¦ 3 ¦ 3, -3
1 ± √2 ¦ 2 ¦ 1-\sqrt2, 1+\sqrt2
3 or 4 ¦ 4 ¦ 4, 3
3 or 4 ¦ 3 ¦ 3 and 4
3–5 ¦ 5 ¦ 3 to 5
3-5 ¦ 5 ¦ 3-5
3 to 5 ¦ 3 ¦ 3–5
2 1/2 ¦ 1/2 ¦ 2.5
2½ ¦ 2 ¦ 2.5
2 and a half ¦ 2 ¦ 2.5
1\frac{3}{4} ¦ 3/4 ¦ 1.75
12 500 ¦ 500 ¦ 12500
12\,500 ¦ 12 ¦ 12500
6.1 × 10^14 ¦ 14 ¦ 6.1e14
6.1 x 10^14 ¦ 6.1 ¦ 6.1e14
7×10⁻⁵ ¦ 7 ¦ 0.00007
2.5 million ¦ 2.5 ¦ 2500000
3万 ¦ 3 ¦ 30000
4分之3 ¦ 3 ¦ 0.75
−7 ¦ 7 ¦ -7
negative 7 ¦ 7 ¦ -7
43_5 ¦ 43 ¦ 43_{5}
101₂ ¦ 2 ¦ (101)_2
0.\overline{3} ¦ 3 ¦ 1/3
0.333... ¦ 0.333 ¦ 1/3
2 hours 30 minutes ¦ 30 ¦ 2 hours 30 minutes
7 remainder 2 ¦ 2 ¦ 7 remainder 2
2x = 10 ¦ 10 ¦ 2x=10
"""
FRAMES = [
    "@",
    r"\boxed{@}",
    "<answer>@</answer>",
    "The answer is @.",
    "So we get @ in the end.",
    "**Answer:** $@$",
    "所以结果是@。",
]

RIGHT = r"""
\boxed{6.1 \times 10^{14}} ¦ 6.1e14
\boxed{2e6} ¦ 2 \times 10^{6}
\boxed{2E+06} ¦ 2000000
\boxed{1.5\cdot10^{-3}} ¦ 1.5e-3
\boxed{10^{-7}} ¦ 1e-07
It is 3e8 m/s. ¦ 3 \times 10^8
\boxed{6 ÷ 4} ¦ 1.5
\boxed{∛8} ¦ 2
\boxed{\sqrt[3]{-8}} ¦ -2
\boxed{√(x+1)} ¦ \sqrt{1+x}
\boxed{√2/2} ¦ \frac{1}{\sqrt2}
\boxed{-2 1/2} ¦ -2.5
It is 2 and 1/2 cups. ¦ 2.5
It takes 1\frac{3}{4} hours. ¦ 1.75
\boxed{45°} ¦ 45^\circ
It is 45°. ¦ 45
It is 20 °C. ¦ 20
\boxed{30^\circ, 60^\circ} ¦ 60, 30
\boxed{∞} ¦ \infty
\boxed{1{,}200} ¦ 1200
\boxed{10,\!080} ¦ 10080
\boxed{1,00,000} ¦ 100000
\boxed{\frac{1,000}{3}} ¦ 1000/3
\boxed{(1,200)} ¦ (1, 200)
\boxed{\textbf{(D)}\ 17} ¦ D
\boxed{\textbf{(D)}\ 17} ¦ 17
\boxed{D} ¦ \text{(D)}
The answer is (C) 17. ¦ C
Answer: B) a circle ¦ B
The answer is C. 17 ¦ C
The correct option is C because 3 > 2. ¦ C
The answer is **B**. ¦ B
<answer>C</answer> ¦ C
C ¦ (C)
<think>\boxed{3}</think><answer>4</answer> ¦ 4
<answer>New York</answer> ¦ new york
exp(5) - 2 ¦ e^{5} - 2
E**2 ¦ e^2
2*sqrt(3)/3 ¦ \frac{2}{\sqrt{3}}
sqrt(2 + sqrt(3)) ¦ \frac{\sqrt6+\sqrt2}{2}
x**2 + 2*x + 1 ¦ (x+1)^2
x*(x + 1) ¦ x(x+1)
2**(1/3) ¦ \sqrt[3]{2}
2**3**2 ¦ 512
1 + 2*I ¦ 1+2i
(1+2j) ¦ 1+2i
-oo ¦ -\infty
pi/4 ¦ \arctan 1
atan(1/2) ¦ \arctan\frac12
Abs(x - 1) ¦ |1-x|
Fraction(1, 2) ¦ 0.5
np.float64(0.5) ¦ 1/2
Eq(y, 2*x + 3) ¦ y = 3+2x
Interval.Lopen(3, 4) ¦ (3,4]
Union(Interval.open(-oo, 2), Interval.open(3, oo)) ¦ (-\infty, 2) \cup (3, \infty)
(-2 < x) & (x < 3) ¦ (-2, 3)
Matrix([[1, 2], [3, 4]]) ¦ \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}
Matrix([[1], [2]]) ¦ \begin{pmatrix} 1 \\ 2 \end{pmatrix}
[3, 5, 7] ¦ 7, 5, 3
[5] ¦ 5
{x: 1, y: 2} ¦ (1, 2)
0.30000000000000004 ¦ 0.3
0.09999999999999432 ¦ 0.1
17/3 ¦ 5.666666666666668
0.666667 ¦ 0.6666666666666666
3.1415926 ¦ \pi
1.4142135623730951 ¦ \sqrt2
所以还剩 18 个。 ¦ 18
答案：18 ¦ 18
一共有18本书。 ¦ 18
答案是１８。 ¦ 18
答案是十八。 ¦ 18
答案是一百零五 ¦ 105
3+4=7，所以一共有7个。 ¦ 7
答案是18，因为他用了3个。 ¦ 18
一共3万5千元。 ¦ 35000
重5千克。 ¦ 5
故选C。 ¦ C
\boxed{18个} ¦ 18
答えは１，２００円です。 ¦ 1200
りんごは18個です。 ¦ 18
정답은 18입니다. ¦ 18
모두 3만 원입니다. ¦ 30000
Ответ: 18 яблок. ¦ 18
Получается 3,5 кг. ¦ 3.5
Всего 12 500 рублей. ¦ 12500
Die Antwort ist 3,5. ¦ 3.5
Das kostet 1.200 Euro. ¦ 1200
Das sind 1.234,56 €. ¦ 1234.56
Es sind 2,125 Liter. ¦ 2.125
Das sind 1,5 + 2,25 = 3,75 Liter. ¦ 3.75
La réponse est 1 234,5. ¦ 1234.5
Il y a 18 pommes. ¦ 18
\boxed{3{,}5} ¦ 3.5
\boxed{0,125} ¦ 1/8
الجواب هو ١٨ ¦ 18
الناتج ٣٫٥ ¦ 3.5
उत्तर: १८ ¦ 18
The answer is eighteen. ¦ 18
The answer is 42! ¦ 42
It is 7, not 8. ¦ 7
The answer is 18 (3 × 6). ¦ 18
The answer is 18 (after 3 days). ¦ 18
The answer is about 18. ¦ 18
She makes $18 a day. ¦ 18
She makes $5/hour. ¦ 5
It is a 5-year plan. ¦ 5
He came 5th. ¦ 5
So 18 is the value of $x$. ¦ 18
3 apples + 4 apples = 7 apples ¦ 7
He has 3 x 4 = 12 pens. ¦ 12
Total = $3 + $4 = $7. ¦ 7
So 2x = 10 and then x = 5. ¦ 5
- 18 apples ¦ 18
The area is 9\pi square metres. ¦ 9\pi
The area is 25 cm². ¦ 25
The area is 25 square centimeters. ¦ 25\mbox{ cm}^2
\boxed{9\pi\text{ m}^2} ¦ 9\pi
\boxed{5\,\mathrm{m}} ¦ 5 meters
\boxed{60 \text{ km/h}} ¦ 60 kilometers per hour
It weighs 18kg. ¦ 18
\boxed{\$18.90} ¦ 18.9
\boxed{25\%} ¦ 0.25
\boxed{0.25} ¦ 25\%
\boxed{1/2} or 0.5 ¦ 0.5
\boxed{\frac{10}{3} \approx 3.33} ¦ 10/3
So x ≈ 3.14. ¦ 3.14
\boxed{2(3)} ¦ 6
\boxed{\binom{4}{2}\binom{3}{1}} ¦ 18
\boxed{i^2} ¦ -1
\boxed{\log_2 8} ¦ 3
\boxed{\frac{1}{120!}} ¦ \frac{121}{121!}
\boxed{\frac{\cos x}{\sin x}} ¦ \cot x
\boxed{x = 1, y = 2} ¦ (1,2)
\boxed{y = 2, x = 1} ¦ x=1, y=2
$x = \boxed{1}$ or $x = \boxed{-2}$ ¦ -2, 1
\boxed{x < 1 \text{ or } x > 3} ¦ (-\infty,1)\cup(3,\infty)
\boxed{[-2,7]} ¦ x \in [-2,7]
\boxed{2x + 2y \le 6} ¦ 3 \ge x + y
\boxed{-10x + 14y = 8} ¦ 5x - 7y + 4 = 0
\boxed{\{-2, 1+\sqrt5, 1-\sqrt5\}} ¦ \{1\pm\sqrt{5},-2\}
\boxed{\frac13\begin{bmatrix} 1 \\ 2 \end{bmatrix}} ¦ \begin{pmatrix} 1/3 \\ 2/3 \end{pmatrix}
\boxed{\text{East}} ¦ east
\boxed{xy} ¦ yx
{"answer": "3/4"} ¦ 0.75
There are 18 fifth graders. ¦ 18
He went 60 miles - 35 miles = 25 miles. ¦ 25
When $t = 2$, $x = 5$. ¦ 5
We have $k + k + 2 = 2k + 2$. ¦ 2k+2
It is 4:30 p.m. ¦ 4:30 pm
\boxed{18^\text{th}} ¦ 18
\boxed{\frac{1}{2} m v^2} ¦ \frac{mv^2}{2}
概率是四分之三。 ¦ 0.75
一共有十八本书。 ¦ 18
"""

WRONG = r"""
\boxed{\frac{1}{120!}} ¦ \frac{1}{121!}
\boxed{e^{-1000}} ¦ 0
\boxed{1 + 10^{-200}} ¦ 1
\boxed{10^{-200}x} ¦ 10^{-201}x
\boxed{(2^{-80}, 1)} ¦ (2^{-81}, 1)
\boxed{x = 2^{-80}} ¦ x = 2^{-81}
\boxed{1e-400} ¦ 2e-400
\boxed{10^{30}+1} ¦ 10^{30}
\boxed{10^{30}+1} ¦ 1e30
\boxed{\sqrt{10^{40}+1}} ¦ 10^{20}
\boxed{123456789012345678.1} ¦ 123456789012345678.2
\boxed{1.0000000000000001} ¦ 1
\boxed{3.0000001} ¦ 3
\boxed{0.1234567} ¦ 0.1234568
\boxed{0.33} ¦ 1/3
\boxed{3.14} ¦ \pi
\boxed{\frac{355}{113}} ¦ \pi
\boxed{team} ¦ meat
\boxed{\text{no}} ¦ on
\boxed{ABC} ¦ ACB
\boxed{(team, 1)} ¦ (meat, 1)
\boxed{43_7} ¦ 43_5
\boxed{43} ¦ 43_5
\boxed{23} ¦ 43_5
\boxed{43_7 + 1} ¦ 44
\boxed{2(3)} ¦ 5
\boxed{\binom{4}{2}\binom{3}{1}} ¦ 9
\boxed{1 2} ¦ 3
\boxed{1 2} ¦ 12
\boxed{5!!} ¦ 120!
\boxed{3R^2} ¦ 3r^2
\boxed{f'(x)} ¦ f(x)
\boxed{1, 2, \ldots} ¦ 1, 2
\boxed{1/0} ¦ 2/0
\boxed{\infty} ¦ -\infty
\boxed{\sqrt{x^2}} ¦ x
\boxed{\log 2} ¦ \ln 2
\boxed{5 \text{ cm}} ¦ 5 \text{ m}
\boxed{5 \text{ cm}^2} ¦ 5 \text{ cm}^3
It is 5 km. ¦ 5 miles
It is 5 cents. ¦ \$5
\boxed{€5} ¦ $5
\boxed{20°C} ¦ 20°F
\boxed{3 \text{ pm}} ¦ 3 a.m.
\boxed{5 \text{ million}} ¦ 5
\boxed{3 \text{ or more}} ¦ 3
\boxed{25\%} ¦ 0.25\%
\boxed{4:30} ¦ 2:15
\boxed{1:2:3} ¦ 1:3:2
\boxed{4-6} ¦ 3-5
\boxed{(1, 2)} ¦ (2, 1)
\boxed{(1, 2)} ¦ [1, 2]
\boxed{(1, 2)} ¦ 1, 2
\boxed{[1, 2]} ¦ 1, 2
\boxed{(1,5)} ¦ 1.5
\boxed{[3, 1)} ¦ [4, 2)
\boxed{1, 1, 2} ¦ 1, 2, 2
\boxed{1.2} ¦ 1,2
\boxed{x = 2, y = 1} ¦ x=1, y=2
\boxed{2, 1} ¦ x=1, y=2
\boxed{y = 5} ¦ x = 5
\boxed{2x + z = 1} ¦ 1
\boxed{x + y = 0} ¦ 0
\boxed{x < 3} ¦ x \le 3
\boxed{y < 3} ¦ x < 3
\boxed{x > 1 \text{ or } x < 3} ¦ 1 < x < 3
\boxed{x + y < 3} ¦ x + y > 3
\boxed{(0, 9)} ¦ (0,9) \cup (9,36)
\boxed{\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}} ¦ \begin{pmatrix} 1 & 3 \\ 2 & 4 \end{pmatrix}
\boxed{\begin{pmatrix} 1 & 2 \end{pmatrix}} ¦ \begin{pmatrix} 1 \\ 2 \end{pmatrix}
\boxed{\begin{pmatrix} 10^{-9} \\ 0 \end{pmatrix}} ¦ \begin{pmatrix} 0 \\ 0 \end{pmatrix}
\boxed{(A) 17} ¦ (B) 17
\boxed{(A) \text{ or } (B)} ¦ A
The answer is A or B. ¦ A
The answer is (A), (B). ¦ A
Answer: A total of 18. ¦ A
\boxed{3} or \boxed{4} ¦ 4
\boxed{3}, or maybe \boxed{4} ¦ 4
\(\boxed{3}\) 或 \(\boxed{4}\) ¦ 4
\boxed{3} \text{ or } \boxed{4} ¦ 4
\boxed{3} or 4 ¦ 3
\boxed{\frac{10}{2} \approx 7} ¦ 5
The answer is 7 (or 8). ¦ 7
It is 3, or perhaps 4. ¦ 4
It is 3 apples or 4 apples. ¦ 4
It is between 3 and 5. ¦ 5
The answer is not 7. ¦ 7
It is more than 5. ¦ 5
The answer is 5 or more. ¦ 5
There are 5! ways. ¦ 5
There are 20! ways. ¦ 20
It is the square root of 3. ¦ 3
It is half of 10. ¦ 10
It is 20% of 50. ¦ 50
He has 3 apples + 4 apples ¦ 4
He has 3 apples - 4 ¦ 4
He is 5'3". ¦ 3
It costs 18 dollars and 50 cents. ¦ 50
答案是3或4。 ¦ 4
答案是负5。 ¦ 5
答案是根号3。 ¦ 3
答案是三角形 ¦ 3
需要2小时30分钟。 ¦ 30
Это 3 или 4. ¦ 4
Es sind 3 oder 4. ¦ 4
Die Antwort ist 3,5. ¦ 5
Die Antwort ist 3,5. ¦ 35
Das kostet 1.200 Euro. ¦ 1.2
Es sind 2,125 Liter. ¦ 2125
The answer is 3, but it could be 4. ¦ 3
<answer>3</answer> or <answer>4</answer> ¦ 4
The answer is 2 log n. ¦ 2
\boxed{\frac{1}{2} bh} ¦ 0.5
So it is cbrt(2). ¦ 2
So it is 1, 2, ..., 5. ¦ 5
> 5 ¦ 5
\boxed{0x1F} ¦ 0
\boxed{\{1,2,3\}} ¦ (1,2,3)
\boxed{5 \text{ mW}} ¦ 5 \text{ MW}
答案是3个半。 ¦ 3
这是一个难题。 ¦ 1
"""


def table(text):
    return [line.split(" ¦ ") for line in text.strip().splitlines()]


@pytest.mark.parametrize(("answer", "piece", "whole"), table(PIECES))
def test_the_whole_answer_is_right_and_a_piece_is_wrong(answer, piece, whole):
    replies = [frame.replace("@", answer) for frame in FRAMES]
    assert [reply for reply in replies if grade_math(reply, piece)] == []
    assert [reply for reply in replies if not grade_math(reply, whole)] == []
    assert not grade_math(rf"\boxed{{{piece}}}", answer)


@pytest.mark.parametrize(("reply", "gold"), table(RIGHT))
def test_right_in_another_notation_or_language(reply, gold):
    assert grade_math(reply, gold)


@pytest.mark.parametrize(("reply", "gold"), table(WRONG))
def test_unequal_answers_and_hedges_are_wrong(reply, gold):
    assert not grade_math(reply, gold)


@pytest.mark.parametrize("space", ["\u2009", "\u202f", "\u00a0", r"\,", r"\ ", "~"])
def test_a_thin_space_groups_digits(space):
    assert grade_math(f"It is 1{space}234{space}500 in all.", 1234500)


def test_numbers_lists_and_words_need_no_worker(monkeypatch):
    monkeypatch.setattr(maths, "ask_worker", lambda *_: pytest.fail("asked the worker"))
    right = [
        "It is $1,200.",
        r"\boxed{1.2\times10^3}",
        r"\boxed{\dfrac{2400}{2}}",
        "x = 1200 km",
        "共１２００个",
    ]
    wrong = ["It is 12%.", "3 or 4", r"\boxed{(1, 2)}", "Answer: none", "2½", "x > 3"]
    assert [grade_math(reply, 1200) for reply in right + wrong] == [True] * 5 + [False] * 6


VOTES = [
    ["0.5", "1/2", r"\frac{1}{2}", r"\dfrac12", "½", ".50", "5e-1", r"5 \times 10^{-1}", "$2/4$"],
    ["1200", "1,200", r"\$1,200.00", "1.2e3", "１２００", r"1\,200"],
    ["7/2", "3 1/2", r"3\frac{1}{2}", "3.5"],
    ["31/2"],
    ["-3", "−3"],
    ["0.333333"],
    ["1/3", r"0.\overline{3}"],
    ["5 cm", r"5\text{ cm}", "5.0 centimeters"],
    ["5 m"],
    ["5m"],
    ["5"],
    ["5%"],
    ["3√5", r"3 \sqrt5", "3sqrt(5)", r"\sqrt{45}"],
    [r"\frac{\sqrt2}{2}", r"1/\sqrt{2}", r"\sqrt{\frac12}"],
    ["7", "3+4", r"\sqrt{49}"],
    ["(x+1)^2", "x^2+2x+1"],
    ["(y+1)^2"],
    ["2|x|"],
    ["2x"],
    ["2023-01-05"],
    ["2017"],
    ["(1, 2)", r"\left(1,2\right)"],
    ["[1, 2]"],
    ["1 2"],
    ["12"],
    ["C", "(C)", r"\text{(C)}"],
    ["team", "Team"],
    ["meat"],
    ["43_5"],
    ["43_7"],
]


def test_equal_answers_share_a_vote_key_and_others_do_not():
    keys = [{canonical_answer(answer) for answer in group} for group in VOTES]
    assert [group for group in keys if len(group) > 1] == []
    assert len(set().union(*keys)) == len(VOTES)


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("3 + 4 = 7 apples", 7),
        ("It takes 7 hours.", 7),
        ("So x = 7.", 7),
        ("3 + 4", None),
        ("7π", None),
        ("7%", None),
    ],
)
def test_the_number_that_a_reply_states(reply, value):
    assert numeric_value(final_answer(reply)) == value
