//! Writes a YAML document as JSON text while it is parsed, so that no tree of it is ever built.
//!
//! `serde-transcode` does the same, but it turns each error into a string, and `yaml` needs the parser's typed errors.

use std::fmt;

use serde::Serialize;
use serde::de::{Deserialize, DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::limits::{MAX_OBJECT_BYTES, MAX_OBJECTS, oversized_object, too_many_objects};

const BAD_KEY: &str = "a key is not a string, a number or a boolean; put it in quotes";

pub struct JsonDocument(pub Box<RawValue>);

impl<'de> Deserialize<'de> for JsonDocument {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let mut writer = Writer::default();
        source.deserialize_any(&mut writer)?;
        let json = String::from_utf8(writer.json).map_err(Error::custom)?;
        RawValue::from_string(json).map(Self).map_err(Error::custom)
    }
}

#[derive(Default)]
struct Writer {
    json: Vec<u8>,
    depth: usize,
    is_in_key: bool,
    /// Where in `json` the current object begins: the document, or an item of a List.
    object_start: usize,
}

impl Writer {
    fn scalar<E: Error>(&mut self, value: impl Serialize) -> Result<(), E> {
        serde_json::to_writer(&mut self.json, &value).map_err(E::custom)
    }

    /// Refuses an oversized object at once, since parsing the rest of it could take many seconds.
    fn check_size<E: Error>(&self) -> Result<(), E> {
        if self.json.len() - self.object_start > MAX_OBJECT_BYTES {
            return Err(E::custom(oversized_object()));
        }
        Ok(())
    }

    fn open<E: Error>(&mut self, bracket: u8) -> Result<(), E> {
        // The parser copies each key, so going on into keys within keys would multiply the memory that it takes.
        if self.is_in_key {
            return Err(E::custom(BAD_KEY));
        }
        self.depth += 1;
        self.json.push(bracket);
        Ok(())
    }

    fn close(&mut self, bracket: u8) {
        self.depth -= 1;
        self.json.pop_if(|last| *last == b',');
        self.json.push(bracket);
    }
}

impl<'de> DeserializeSeed<'de> for &mut Writer {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<(), D::Error> {
        source.deserialize_any(&mut *self)?;
        self.check_size()
    }
}

impl<'de> Visitor<'de> for &mut Writer {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_i128<E: Error>(self, value: i128) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_u128<E: Error>(self, value: u128) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_bytes<E: Error>(self, value: &[u8]) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.scalar(())
    }

    fn visit_none<E: Error>(self) -> Result<(), E> {
        self.scalar(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        // A sequence directly under the document may be the `items` of a List, each of which is an object.
        let holds_objects = self.depth == 1;
        let mut count = 0;
        self.open(b'[')?;
        while items.next_element_seed(&mut *self)?.is_some() {
            self.json.push(b',');
            count += 1;
            if holds_objects {
                if count > MAX_OBJECTS {
                    return Err(Error::custom(too_many_objects()));
                }
                self.object_start = self.json.len();
            }
        }
        self.close(b']');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        self.open(b'{')?;
        while fields.next_key_seed(Key(self))?.is_some() {
            self.json.push(b':');
            fields.next_value_seed(&mut *self)?;
            self.json.push(b',');
        }
        self.close(b'}');
        Ok(())
    }
}

/// Writes a mapping's key. JSON's keys are strings, so numbers and booleans get quotes, as they do from kubectl.
struct Key<'a>(&'a mut Writer);

impl<'de> DeserializeSeed<'de> for Key<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<(), D::Error> {
        let writer = self.0;
        let start = writer.json.len();
        writer.is_in_key = true;
        source.deserialize_any(&mut *writer)?;
        writer.is_in_key = false;
        match &writer.json[start..] {
            [b'"', ..] => {}
            b"null" => return Err(Error::custom(BAD_KEY)),
            _ => {
                writer.json.insert(start, b'"');
                writer.json.push(b'"');
            }
        }
        Ok(())
    }
}
