//! Finds a character that does not show in an editor, and that is likely to be the cause of a mistake near it.

/// How many lines from the mistake it is looked for.
const REACH: usize = 12;

fn name_of(character: char) -> Option<&'static str> {
    Some(match character {
        '\u{a0}' | '\u{202f}' => "a no-break space",
        '\u{ad}' => "a soft hyphen",
        '\u{2000}'..='\u{200a}' | '\u{205f}' | '\u{3000}' => "a typographic space",
        '\u{200b}'..='\u{200d}' | '\u{2060}' => "a zero-width character",
        '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => "a mark of writing direction",
        '\u{feff}' => "a byte order mark",
        _ => return None,
    })
}

/// Returns the end of a message about a mistake on this line. On other lines only the indentation and the key can do harm.
pub fn hint(text: &str, line: Option<u64>) -> Option<String> {
    let own = usize::try_from(line?).ok()?.checked_sub(1)?;
    let near = text.lines().enumerate().take(own + REACH).skip(own.saturating_sub(REACH));
    let suspects = near.filter_map(|(index, line)| {
        let code = line.split('#').next().unwrap_or_default();
        let end = if index == own { code.len() } else { code.find(": ").unwrap_or(code.len()) };
        let mut characters = code[..end].chars().zip(1..);
        characters.find_map(|(character, column): (char, usize)| Some((index, column, character, name_of(character)?)))
    });
    let (index, column, character, name) = suspects.min_by_key(|(index, ..)| index.abs_diff(own))?;
    let code = u32::from(character);
    Some(format!(" (line {} has {name}, U+{code:04X}, at column {column}, which does not show; retype it)", index + 1))
}
