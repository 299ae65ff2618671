//! From YAML to JSON text, which is small in memory and can be read one object at a time.

use std::cell::RefCell;
use std::io::Write;

use serde::de::{Deserialize, Deserializer, Error};

use super::limits::{Gauge, MAX_DEPTH, MAX_OBJECT_BYTES, MAX_OBJECTS, MIB, oversized_object, too_many_objects};

/// What aliases may add to a file, beyond its own size again.
const MAX_ALIAS_BYTES: usize = 16 * MIB;
const TOO_MANY_ALIASES: &str = "its anchors and aliases stand for over a million values; write it out, or split it";
/// The parser can take four times a file's size.
const MAX_BYTES: usize = 100 * MIB;

pub fn options() -> serde_saphyr::Options {
    let (mut options, mut budget) = (serde_saphyr::Options::default(), serde_saphyr::Budget::default());
    // The gauge sets these limits, and one level deeper than it allows keeps the stack safe.
    (budget.max_events, budget.max_nodes, budget.max_total_scalar_bytes) = (usize::MAX, usize::MAX, usize::MAX);
    (budget.max_depth, budget.max_documents, budget.max_reader_input_bytes) = (MAX_DEPTH + 1, MAX_OBJECTS, None);
    (budget.max_merge_keys, budget.enforce_alias_anchor_ratio) = (MAX_OBJECTS, false);
    (options.budget, options.with_snippet) = (Some(budget), false);
    options
}

#[derive(Default)]
struct Sink {
    json: Vec<u8>,
    room: usize,
    gauge: Gauge,
    excess: Option<String>,
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let is_full = self.json.len() + bytes.len() > self.room;
        let overflow =
            is_full.then(|| "it is too large once its aliases are expanded; split it, or export JSON".into());
        if let Some(excess) = self.gauge.measure(bytes).err().or(overflow) {
            return Err(std::io::Error::other(self.excess.insert(excess).clone()));
        }
        self.json.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

thread_local! {
    /// The YAML library gives a document to a type, not to a value that could hold this.
    static SINK: RefCell<Sink> = RefCell::default();
}

struct Transcoded;

impl<'de> Deserialize<'de> for Transcoded {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        SINK.with_borrow_mut(|sink| {
            let mut json = serde_json::Serializer::new(&mut *sink);
            serde_transcode::transcode(source, &mut json).map_err(D::Error::custom)?;
            sink.json.push(b'\n');
            Ok(Self)
        })
    }
}

/// Refuses, from its lines alone, what the parser would take long to get through.
fn glance(text: &str) -> Result<(), String> {
    if text.len() > MAX_BYTES {
        return Err(format!("it is YAML of over {} MiB; export JSON, or use `joiner snapshot`", MAX_BYTES / MIB));
    }
    let (mut documents, mut object_bytes) = (0, 0);
    for line in text.lines() {
        let is_item = ["- ", "  - ", "    - "].iter().any(|start| line.starts_with(start));
        documents += usize::from(line.starts_with("---"));
        object_bytes = line.trim_start().len() + if is_item || line.starts_with("---") { 0 } else { object_bytes };
        if object_bytes > MAX_OBJECT_BYTES {
            return Err(oversized_object());
        }
    }
    if documents > MAX_OBJECTS { Err(too_many_objects()) } else { Ok(()) }
}

/// One line for each document that is not empty.
pub fn to_json(text: &str) -> Result<String, String> {
    glance(text)?;
    let room = 2 * text.len() + MAX_ALIAS_BYTES;
    SINK.set(Sink { room, ..Sink::default() });
    let outcome = serde_saphyr::read_with_options::<_, Transcoded>(&mut text.as_bytes(), options())
        .try_for_each(|each| each.map(drop));
    let sink = SINK.take();
    match (outcome, sink.excess) {
        (_, Some(excess)) => Err(excess),
        (Err(error), None) => Err(match error.to_string() {
            text if text.contains("Anchor") || text.contains("alias replay") => TOO_MANY_ALIASES.into(),
            text => format!("this is not valid YAML: {text}"),
        }),
        (Ok(()), None) => String::from_utf8(sink.json).map_err(|error| error.to_string()),
    }
}
