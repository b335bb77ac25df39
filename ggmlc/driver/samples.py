"""A text written for ggmlc, on which artefacts are judged. It shares no subject with the calibration text."""

VERIFICATION = """\
Before clocks were common, most people told the time by the sun. A shadow that pointed north meant noon, and the \
rest of the day was a matter of judgement. Each town kept its own hours, and nobody minded, because nobody could \
travel fast enough to notice the difference. The railways changed that. A timetable is useless if every station \
disagrees about when nine o'clock is, so the companies began to carry a single time along their lines, first by \
watch and later by telegraph. Some towns resisted for years, and a few public clocks were fitted with two minute \
hands. In the end convenience won. Today the whole world sets its watches by atoms, which never tire and never \
drift, and a satellite that is wrong by a millionth of a second will put a ship on the wrong side of the harbour. \
Yet we still say that the sun is highest at noon, although in most places, on most days, it is not.

def minutes_between(start, end):
    \"\"\"Both are times of day such as "09:30". The end may be on the next day.\"\"\"
    def minutes(text):
        hours, _, rest = text.partition(":")
        return int(hours) * 60 + int(rest or 0)

    difference = minutes(end) - minutes(start)
    if difference < 0:
        difference += 24 * 60
    return difference

for departure, arrival in [("08:15", "11:40"), ("23:50", "06:05")]:
    print(f"{departure} to {arrival}: {minutes_between(departure, arrival)} minutes")

Question: If it is noon in Lisbon, what time is it in Tokyo?
Answer: In winter it is nine in the evening, because Japan is nine hours ahead. À quelle heure part le dernier \
bateau ? Es ist schon spät. 现在几点了?
"""
