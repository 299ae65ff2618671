//! Evaluates the CEL expressions that select devices, for the `allocator`. A bad expression gives an error, never a
//! panic.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use std::sync::LazyLock;

use kube_cel::KubeCelExt;
use kube_cel::cel::{Context, Program, Value};
use rustc_hash::FxHashMap;

use super::Device;

/// The interpreter recurses for each operator and bracket, so their number is bounded, and it gets a stack to match.
const MAX_SYMBOLS: usize = 400;
const STACK_BYTES: usize = 256 << 20;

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

/// The interpreter panics on syntax that it lacks, such as message literals.
fn guarded<T>(work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    stacker::maybe_grow(STACK_BYTES / 2, STACK_BYTES, || catch_unwind(AssertUnwindSafe(work)))
        .unwrap_or_else(|_| Err("it uses syntax that is not supported".into()))
}

fn compile(expression: &str) -> Result<Program, String> {
    let is_nesting = |c: &char| "([{.?!+-*/%<>=&|".contains(*c);
    if expression.chars().filter(is_nesting).count() + expression.matches(" in").count() > MAX_SYMBOLS {
        return Err(format!("it has over {MAX_SYMBOLS} operators and brackets"));
    }
    let first_line = |error: String| error.lines().next().unwrap_or_default().to_owned();
    guarded(|| Program::compile(&without_bindings(expression)).map_err(|error| first_line(error.to_string())))
}

/// The interpreter lacks `cel.bind(name, value, body)`, which means the same as `[value].map(name, body)[0]`.
fn without_bindings(expression: &str) -> String {
    let mut text = expression.to_owned();
    while let Some((before, rest)) = text.rsplit_once("cel.bind(")
        && let [first, second, end] = argument_ends(rest)[..]
    {
        let name = &rest[..first];
        let value = &rest[first + 1..second];
        let body = &rest[second + 1..end];
        text = format!("{before}[{value}].map({name}, {body})[0]{}", &rest[end + 1..]);
    }
    text
}

/// Where each argument ends, in the text after a call's opening parenthesis.
fn argument_ends(text: &str) -> Vec<usize> {
    let mut ends = Vec::new();
    let mut depth = 0;
    let mut quote = None;
    let mut letters = text.char_indices();
    while let Some((at, letter)) = letters.next() {
        match (quote, letter) {
            (Some(_), '\\') => {
                letters.next();
            }
            (Some(opener), _) => quote = (letter != opener).then_some(opener),
            (None, '"' | '\'') => quote = Some(letter),
            (None, '(' | '[' | '{') => depth += 1,
            (None, ')') if depth == 0 => return [ends, vec![at]].concat(),
            (None, ')' | ']' | '}') => depth -= 1,
            (None, ',') if depth == 0 => ends.push(at),
            _ => {}
        }
    }
    Vec::new()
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
