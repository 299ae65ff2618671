//! Finds the line of a field in YAML text. `source` calls it only once something is wrong, since it
//! parses the text again.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

/// An outline takes many times the memory of its text.
const MAX_BYTES: usize = 4 << 20;

/// The children of a YAML value.
#[derive(Default)]
struct Outline(Vec<Child>);

struct Child {
    /// A mapping's key, or a sequence's index in brackets.
    key: String,
    line: u64,
    outline: Outline,
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        source.deserialize_any(Outline::default())
    }
}

macro_rules! leaves {
    ($($method:ident($($kind:ty)?)),*) => {$(fn $method<E>(self $(, _: $kind)?) -> Result<Self, E> { Ok(self) })*};
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any YAML")
    }

    leaves!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str),
        visit_unit(),
        visit_none()
    );

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<Spanned<Outline>>()? {
            self.0.push(Child {
                key: format!("[{}]", self.0.len()),
                line: item.referenced.line(),
                outline: item.value,
            });
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = fields.next_entry::<Spanned<String>, Outline>()? {
            self.0.push(Child { line: key.referenced.line(), key: key.value, outline: value });
        }
        Ok(self)
    }
}

impl Outline {
    /// Keys may hold dots themselves, so the longest that the path starts with is taken.
    fn line(&self, path: &str) -> Option<u64> {
        let follows = |child: &&Child| {
            path.strip_prefix(&child.key).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
        };
        let child = self.0.iter().filter(follows).max_by_key(|child| child.key.len())?;
        child.outline.line(path[child.key.len()..].trim_start_matches('.')).or(Some(child.line))
    }
}

/// The line of a path such as `spec.taints[0].key` in one document, or else that of its nearest parent.
pub fn line_of(text: &str, document: usize, path: &str) -> Option<u64> {
    if text.len() > MAX_BYTES {
        return None;
    }
    let mut bytes = text.as_bytes();
    let mut outlines = serde_saphyr::read_with_options(&mut bytes, super::yaml::options(text.len()));
    let outline: Outline = outlines.nth(document)?.ok()?;
    outline.line(path).or(outline.0.first().map(|child| child.line))
}
