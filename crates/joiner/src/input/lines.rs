//! Finds the line of a field in YAML text. It runs only once something is wrong.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

/// An outline takes many times the memory of its text.
const MAX_BYTES: usize = 4 << 20;

/// The children of a YAML value: each with its key or index, and its line.
#[derive(Default)]
struct Outline(Vec<(String, u64, Outline)>);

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
            self.0.push((format!("[{}]", self.0.len()), item.referenced.line(), item.value));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = fields.next_entry::<Spanned<String>, Outline>()? {
            self.0.push((key.value, key.referenced.line(), value));
        }
        Ok(self)
    }
}

impl Outline {
    /// Keys may hold dots themselves, so the longest that the path starts with is taken.
    fn line(&self, path: &str) -> Option<u64> {
        let follows = |(key, ..): &&(String, u64, Outline)| {
            path.strip_prefix(key.as_str()).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
        };
        let (key, line, child) = self.0.iter().filter(follows).max_by_key(|(key, ..)| key.len())?;
        child.line(path[key.len()..].trim_start_matches('.')).or(Some(*line))
    }
}

/// The line of a path such as `spec.taints[0].key` in one document, or else that of its nearest parent.
pub fn line_of(text: &str, document: usize, path: &str) -> Option<u64> {
    let mut bytes = Some(text.as_bytes()).filter(|bytes| bytes.len() <= MAX_BYTES)?;
    let outline: Outline = serde_saphyr::read_with_options(&mut bytes, super::yaml::options()).nth(document)?.ok()?;
    outline.line(path).or(outline.0.first().map(|(_, line, _)| *line))
}
