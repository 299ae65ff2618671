//! Reads a budget's schedule as Karpenter's cron library does.
//!
//! That library has forms that `croner` lacks, such as `0/6`, and it takes `*/2` in a day field for a restriction. So
//! each field that it can read is spelled out as a list. Any other field is left to `croner`.

use std::collections::BTreeSet;
use std::str::FromStr;

use croner::Cron;
use croner::errors::CronError;

struct Field {
    min: u32,
    max: u32,
    /// The names of the values from `min` on.
    names: &'static [&'static str],
}

const FIELDS: [Field; 5] = [
    Field { min: 0, max: 59, names: &[] },
    Field { min: 0, max: 23, names: &[] },
    Field { min: 1, max: 31, names: &[] },
    Field {
        min: 1,
        max: 12,
        names: &["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"],
    },
    Field { min: 0, max: 6, names: &["sun", "mon", "tue", "wed", "thu", "fri", "sat"] },
];

impl Field {
    fn value(&self, text: &str) -> Option<u32> {
        let named = (self.min..).zip(self.names).find(|(_, name)| name.eq_ignore_ascii_case(text));
        named.map(|(value, _)| value).or(text.parse().ok()).filter(|value| (self.min..=self.max).contains(value))
    }

    /// Returns `*`, or the field's values as a list.
    fn spell_out(&self, text: &str) -> Option<String> {
        let mut values = BTreeSet::new();
        let mut is_any = false;
        for item in text.split(',').filter(|item| !item.is_empty()) {
            let (range, step) = item.split_once('/').map_or((item, None), |(range, step)| (range, Some(step)));
            let every = step.map_or(Some(1), |step| step.parse::<usize>().ok().filter(|step| *step > 0))?;
            let (first, last) = match range.split_once('-') {
                Some((first, last)) => (self.value(first)?, self.value(last)?),
                None if range == "*" || range == "?" => {
                    is_any |= every == 1;
                    (self.min, self.max)
                }
                None if step.is_some() => (self.value(range)?, self.max),
                None => (self.value(range)?, self.value(range)?),
            };
            if first > last {
                return None;
            }
            values.extend((first..=last).step_by(every));
        }
        let list: Vec<String> = values.iter().map(u32::to_string).collect();
        (!list.is_empty()).then(|| if is_any { "*".into() } else { list.join(",") })
    }
}

pub fn parse_schedule(schedule: &str) -> Result<Cron, CronError> {
    let words: Vec<&str> = schedule.split_whitespace().collect();
    if words.len() != FIELDS.len() {
        return Cron::from_str(if words == ["@midnight"] { "@daily" } else { schedule });
    }
    let fields = FIELDS.iter().zip(words).map(|(field, word)| field.spell_out(word).unwrap_or(word.into()));
    Cron::from_str(&fields.collect::<Vec<_>>().join(" "))
}
