//! Reads and writes Kubernetes quantities, such as `500m` and `2Gi`, for requests, limits and capacities.

use std::borrow::Cow;

use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::SharedMap;
use crate::schema::QUANTITY;

pub type Quantities = SharedMap<Quantity>;

/// A Kubernetes quantity, in thousandths of its unit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Quantity(i128);

const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL: [&str; 6] = ["k", "M", "G", "T", "P", "E"];

impl Quantity {
    pub fn from_milli(milli: i64) -> Self {
        Self(milli.into())
    }

    pub fn from_units(units: i64) -> Self {
        Self(i128::from(units) * 1000)
    }

    pub fn milli(self) -> i64 {
        self.0.clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }

    /// Whole units, rounded up as Kubernetes rounds them.
    pub fn units(self) -> i64 {
        Self(self.0.saturating_add(999).div_euclid(1000)).milli()
    }

    /// Reads any spelling. Amounts finer than a thousandth round up, and huge ones saturate.
    pub fn parse(text: &str) -> Option<Self> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
        let (number, suffix) = unsigned.split_at(end);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if whole.len() + fraction.len() == 0 || fraction.contains('.') {
            return None;
        }
        let fraction = &fraction[..fraction.len().min(12)];
        let digits = whole.bytes().chain(fraction.bytes());
        let mantissa = digits.fold(0u128, |sum, digit| sum.saturating_mul(10).saturating_add((digit - b'0').into()));
        let step = |table: [&str; 6]| table.iter().position(|known| *known == suffix).map(|index| index as i32 + 1);
        let (twos, tens) = match (suffix, step(BINARY), step(DECIMAL)) {
            (_, Some(step), _) => (10 * step, 0),
            (_, _, Some(step)) => (0, 3 * step),
            ("", ..) => (0, 0),
            ("m", ..) => (0, -3),
            ("u", ..) => (0, -6),
            ("n", ..) => (0, -9),
            _ => (0, suffix.strip_prefix(['e', 'E'])?.parse::<i16>().ok()?.into()),
        };
        let scaled = mantissa.saturating_mul(1 << twos);
        let tens = tens + 3 - fraction.len() as i32;
        let power = 10u128.saturating_pow(tens.unsigned_abs());
        let milli = if tens < 0 { scaled.div_ceil(power) } else { scaled.saturating_mul(power) };
        let milli = milli.min(i64::MAX as u128 * 1000) as i128;
        Some(Self(if text.starts_with('-') { -milli } else { milli }))
    }

    /// The canonical spelling of a whole amount, with suffixes of the binary or the decimal kind.
    pub(crate) fn spelled(self, binary: bool) -> String {
        let (base, suffixes) = if binary { (1024, BINARY) } else { (1000, DECIMAL) };
        let mut amount = self.0 / 1000;
        let mut suffix = "";
        for next in suffixes {
            if amount == 0 || amount % base != 0 {
                break;
            }
            amount /= base;
            suffix = next;
        }
        format!("{amount}{suffix}")
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0 % 1000, self.0 / 1000) {
            (0, units) if units >= 1 << 20 => {
                f.write_str(&self.spelled(units % 1_000_000 != 0 || units % (1 << 20) == 0))
            }
            (0, units) => write!(f, "{units}"),
            _ => write!(f, "{}m", self.0),
        }
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

struct QuantityVisitor;

impl Visitor<'_> for QuantityVisitor {
    type Value = Quantity;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a quantity such as 2, 500m or 4Gi")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Quantity, E> {
        Quantity::parse(text.trim()).ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
    }

    fn visit_i64<E: de::Error>(self, units: i64) -> Result<Quantity, E> {
        Ok(Quantity::from_units(units))
    }

    fn visit_u64<E: de::Error>(self, units: u64) -> Result<Quantity, E> {
        Ok(Quantity::from_units(units.try_into().unwrap_or(i64::MAX)))
    }

    fn visit_f64<E: de::Error>(self, units: f64) -> Result<Quantity, E> {
        self.visit_str(&units.to_string())
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(QuantityVisitor)
    }
}

impl JsonSchema for Quantity {
    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "anyOf": [{"type": "integer"}, {"type": "string"}],
            "pattern": format!("^{QUANTITY}$"),
            "x-kubernetes-int-or-string": true,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_spelling() {
        let cases = [
            ("1", 1000),
            ("+0.1", 100),
            (".5", 500),
            ("5.", 5000),
            ("250m", 250),
            ("1n", 1),
            ("1.5Ki", 1_536_000),
            ("129e6", 129_000_000_000),
            ("1E-3", 1),
            ("-2k", -2_000_000),
            ("1e400", i64::MAX),
        ];
        for (text, milli) in cases {
            assert_eq!(Quantity::parse(text).map(Quantity::milli), Some(milli), "{text}");
        }
    }

    #[test]
    fn refuses_near_misses() {
        for text in ["", ".", "Gi", "1GB", "1 Gi", "1K", "1.2.3", "1e", "--1", "1é"] {
            assert_eq!(Quantity::parse(text), None, "{text}");
        }
    }

    #[test]
    fn what_is_written_reads_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let quantity =
                Quantity::from_milli(random.i64(0..5000) * [1, 1000, 1000 << 20, 1_000_000_000][random.usize(..4)]);
            assert_eq!(Quantity::parse(&quantity.to_string()), Some(quantity));
        }
    }
}
