//! Seeded damage to valid input, for fuzzing parsers. `JOINER_FUZZ` multiplies the number of cases.

const PIECES: [&str; 32] = [
    "0",
    "9",
    "-",
    "+",
    ".",
    "e",
    "E",
    "m",
    "h",
    "s",
    "Ki",
    "Ei",
    "e308",
    "e-400",
    "9223372036854775807",
    "18446744073709551616",
    "99999999999999999999999999999999999999999",
    "é",
    "µ",
    "\u{0}",
    " ",
    "\n",
    "\"",
    ":",
    ",",
    "[]",
    "{}",
    "null",
    "*",
    "/",
    "%",
    "&a ",
];

pub fn mutations(samples: &[&str], count: usize) -> impl Iterator<Item = String> {
    let factor: usize = std::env::var("JOINER_FUZZ").ok().and_then(|text| text.parse().ok()).unwrap_or(1);
    let mut rng = fastrand::Rng::with_seed(1);
    (0..count * factor).map(move |_| {
        let mut text: Vec<char> = samples[rng.usize(..samples.len())].chars().collect();
        for _ in 0..rng.usize(1..4) {
            let start = rng.usize(..=text.len());
            let word = text[start..].iter().take_while(|c| c.is_alphanumeric()).count();
            let end = [start, (start + 1).min(text.len()), start + word][rng.usize(..3)];
            let piece: Vec<char> = match rng.u8(..4) {
                0 => Vec::new(),
                1 => text[rng.usize(..=start)..start].iter().take(12).copied().collect(),
                _ => PIECES[rng.usize(..PIECES.len())].chars().collect(),
            };
            text.splice(start..end, piece);
        }
        text.into_iter().collect()
    })
}
