//! A tool's arguments, as models and their clients really send them: `"5"` or `5.0` for 5, `"true"`, or a list as the
//! text of its JSON. A value of the wrong type is taken where it can mean only one thing.

use execd_proto::{Error, Result};
use rmcp::model::JsonObject;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Every integer up to this is a float exactly.
const MAX_EXACT: f64 = (1u64 << 53) as f64;

/// The arguments, with the types that the tool's schema names.
pub fn repaired(mut arguments: JsonObject, schema: &JsonObject) -> JsonObject {
    for (name, value) in &mut arguments {
        if let Some(field) = schema.get("properties").and_then(|fields| fields.get(name)) {
            convert(value, field);
        }
    }
    // Some clients make a model give every argument, and it sends null for those that it means to omit.
    arguments.retain(|_, value| !value.is_null());
    arguments
}

pub fn parse<T: DeserializeOwned>(arguments: JsonObject) -> Result<T> {
    serde_path_to_error::deserialize(Value::Object(arguments)).map_err(refusal)
}

fn refusal(error: serde_path_to_error::Error<serde_json::Error>) -> Error {
    let next = "Call it again with the arguments that its schema names.";
    match error.path().iter().next() {
        Some(_) => Error::invalid(format_args!("`{}`: {}", error.path(), error.inner()), next),
        None => Error::invalid(error.inner(), next),
    }
}

/// Gives a value the type that its schema names, or leaves it to be refused.
fn convert(value: &mut Value, schema: &Value) {
    let wanted = schema["type"].as_str().unwrap_or_default();
    if let Some(meant) = value.as_str().filter(|_| wanted != "string").and_then(|text| read(text, wanted)) {
        *value = meant;
    }
    match (wanted, &mut *value) {
        ("integer", Value::Number(number)) => {
            if let Some(whole) = number.as_f64().filter(|it| it.fract() == 0.0 && it.abs() <= MAX_EXACT) {
                *value = (whole as i64).into();
            }
        }
        ("boolean", Value::Number(number)) => {
            if let Some(bit @ (0 | 1)) = number.as_u64() {
                *value = (bit == 1).into();
            }
        }
        // A fraction is refused, since `1.10` and `1.1` are one number and two texts.
        ("string", Value::Number(number)) if !number.is_f64() => *value = number.to_string().into(),
        ("string", Value::Bool(truth)) => *value = truth.to_string().into(),
        ("array", Value::Array(items)) => items.iter_mut().for_each(|item| convert(item, &schema["items"])),
        // This may be several items in one text, or a list that is not JSON.
        ("array", Value::String(text)) if text.starts_with('[') || text.contains([' ', '\n', ',']) => {}
        ("array", Value::String(_) | Value::Number(_)) => {
            *value = Value::Array(vec![value.take()]);
            convert(value, schema);
        }
        _ => {}
    }
}

/// The value that a text spells, where no text is wanted.
fn read(text: &str, wanted: &str) -> Option<Value> {
    match text.trim() {
        "" | "null" | "None" => Some(Value::Null),
        list if wanted == "array" => serde_json::from_str(list).ok().filter(Value::is_array),
        word => serde_json::from_str(&word.to_ascii_lowercase()).ok(),
    }
}
