//! Evaluates the CEL expressions that select devices, for the `allocator`.

use std::collections::HashMap;
use std::sync::LazyLock;

use kube_cel::KubeCelExt;
use rustc_hash::FxHashMap;

use super::Device;
use crate::cel::{Context, Program, Value, compile, guarded};

/// Values by domain and name.
type Domains = HashMap<String, HashMap<String, Value>>;

pub struct Selectors<'a> {
    context: Context<'static>,
    programs: FxHashMap<&'a str, Result<Program, String>>,
}

impl<'a> Selectors<'a> {
    pub fn new() -> Self {
        Self { context: Context::default().with_all(), programs: FxHashMap::default() }
    }

    pub fn selects(&mut self, expression: &'a str, driver: &str, device: &Device) -> Result<bool, String> {
        let mut scope = self.context.new_inner_scope();
        scope.add_variable_from_value("device", describe(&self.context, expression, driver, device));
        let program = self.programs.entry(expression).or_insert_with(|| compile(expression)).as_ref()?;
        match guarded(|| program.execute(&scope).map_err(|error| error.to_string()))? {
            Value::Bool(verdict) => Ok(verdict),
            _ => Err("its result is neither true nor false".into()),
        }
    }
}

/// Builds the value of the CEL variable `device`.
fn describe(context: &Context, expression: &str, driver: &str, device: &Device) -> Value {
    let convert = |program: &LazyLock<Option<Program>>, text: String| {
        let mut scope = context.new_inner_scope();
        scope.add_variable_from_value("text", text);
        program.as_ref()?.execute(&scope).ok()
    };
    static QUANTITY: LazyLock<Option<Program>> = LazyLock::new(|| compile("quantity(text)").ok());
    static VERSION: LazyLock<Option<Program>> = LazyLock::new(|| compile("semver(text)").ok());
    let attributes = device.attributes.iter().map(|(name, each)| {
        let plain = each.int.map(Value::Int).or(each.bool.map(Value::Bool)).or(each.string.clone().map(Value::from));
        (name, plain.or_else(|| convert(&VERSION, each.version.clone()?)))
    });
    let capacity = device.capacity.iter().map(|(name, each)| (name, convert(&QUANTITY, each.value.to_string())));
    Value::from(HashMap::from([
        ("driver", Value::from(driver)),
        ("allowMultipleAllocations", Value::Bool(device.is_divisible)),
        ("attributes", by_domain(attributes, expression, "attributes[")),
        ("capacity", by_domain(capacity, expression, "capacity[")),
    ]))
}

/// In Kubernetes a domain that a device lacks is empty, so each that the expression indexes by is put in.
fn by_domain<'a>(values: impl Iterator<Item = (&'a String, Option<Value>)>, expression: &str, index: &str) -> Value {
    let asked = expression.split(index).skip(1).filter_map(|rest| rest.trim_start().split(['"', '\'']).nth(1));
    let mut domains: Domains = asked.map(|domain| (domain.to_owned(), HashMap::new())).collect();
    for ((domain, name), value) in values.filter_map(|(name, value)| name.split_once('/').zip(value)) {
        domains.entry(domain.into()).or_default().insert(name.into(), value);
    }
    Value::from(domains)
}
