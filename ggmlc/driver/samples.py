"""Texts written for ggmlc. They share no subject, so that what is tuned on one is judged fairly on the other."""

CALIBRATION = """\
A river slows where it meets the sea, and drops the silt that it has carried for hundreds of miles. Over centuries \
the silt builds a delta, whose channels shift with every large flood. Farmers prize such land, but they must live \
with the water that made it.

User: My bread comes out dense and flat. What am I doing wrong?
Assistant: The most likely cause is that the dough has not risen enough. Check that your yeast is fresh, keep the \
bowl somewhere warm (about 25 degrees), and wait until the dough has doubled before you shape it.

def moving_average(values, window=3):
    \"\"\"Return the mean of each run of `window` values.\"\"\"
    if window <= 0:
        raise ValueError("window must be positive")
    return [sum(values[i:i + window]) / window for i in range(len(values) - window + 1)]

If 3x + 7 = 22, then 3x = 15 and so x = 5. A train that covers 180 km in 2.5 hours travels at 72 km/h.

"You're late again," Marta said, without looking up from the ledger. He shook the rain from his coat and told her \
that the bridge had been closed since noon. She didn't believe a word of it.

The council voted 7-2 on Tuesday to extend the library's opening hours, despite concerns about next year's budget.

Le musée est fermé le lundi. Der Zug fährt um acht Uhr ab. ¿Dónde está la estación? 今天的天气很好。
"""

VERIFICATION = """\
Before clocks were common, most people told the time by the sun. A shadow that pointed north meant noon, and the \
rest of the day was a matter of judgement. Each town kept its own hours, and nobody minded, because nobody could \
travel fast enough to notice the difference. The railways changed that. A timetable is useless if every station \
disagrees about when nine o'clock is, so the companies began to carry a single time along their lines, first by \
watch and later by telegraph. Some towns resisted for years, and a few public clocks were fitted with two minute \
hands. In the end convenience won. Today the whole world sets its watches by atoms, which never tire and never \
drift, and a satellite that is wrong by a millionth of a second will put a ship on the wrong side of the harbour. \
Yet we still say that the sun is highest at noon, although in most places, on most days, it is not.
"""
