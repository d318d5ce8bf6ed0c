//! A GGUF file's keys. Arrays and long strings, which are mostly the tokenizer's, are checked and passed over.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;

use super::cursor::Cursor;
use crate::checkpoint::error::{CheckpointError, Result};

const STRING: u32 = 8;
const ARRAY: u32 = 9;
/// The bytes of a value of each type, or for a string or an array the fewest.
const VALUE_BYTES: [usize; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8];

const LONGEST_TEXT: usize = 256;
const DEEPEST_ARRAY: usize = 4;
/// The strings and arrays within arrays, which have to be walked. A large tokenizer has about a million.
const MOST_ITEMS: usize = 1 << 24;

#[derive(Debug)]
pub(super) struct Keys {
    file: PathBuf,
    values: BTreeMap<String, Value>,
}

#[derive(Debug)]
enum Value {
    Integer(i128),
    Float(f64),
    Bool(bool),
    Text(String),
    PassedOver,
}

impl Keys {
    pub fn read(cursor: &mut Cursor, count: usize) -> Result<Self> {
        let (mut values, mut items_left) = (BTreeMap::new(), MOST_ITEMS);
        for number in 0..count {
            let key = cursor.name(format_args!("the name of key {number}"))?;
            let kind = cursor.u32(format_args!("the type of `{key}`"))?;
            let value = ValueReader { cursor, key, items_left: &mut items_left }.value(kind, 0)?;
            if values.insert(key.to_owned(), value).is_some() {
                return Err(cursor.malformed(format_args!("it has the key `{key}` twice")));
            }
        }
        Ok(Self { file: cursor.path.to_owned(), values })
    }

    /// Frees keys that nothing will ask for.
    pub fn clear(&mut self) {
        self.values.clear();
    }

    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        self.typed(key, "a whole number, and not negative", |value| match value {
            Value::Integer(value) => usize::try_from(*value).ok(),
            _ => None,
        })
    }

    pub fn required_size(&self, key: &str) -> Result<usize> {
        self.size(key)?.ok_or_else(|| self.malformed(key, "is missing"))
    }

    pub fn float(&self, key: &str) -> Result<Option<f32>> {
        self.typed(key, "a number", |value| match *value {
            Value::Float(value) => Some(value as f32),
            Value::Integer(value) => Some(value as f32),
            _ => None,
        })
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", |value| match value {
            Value::Bool(value) => Some(*value),
            _ => None,
        })
    }

    /// `general.architecture`, which the names of the model's other keys start with.
    pub fn architecture(&self) -> Result<&str> {
        const KEY: &str = "general.architecture";
        let name = self.typed(KEY, "a name", |value| match value {
            Value::Text(text) => Some(text.as_str()),
            _ => None,
        });
        name?.ok_or_else(|| self.malformed(KEY, "is missing"))
    }

    pub fn malformed(&self, key: &str, cause: impl Display) -> CheckpointError {
        CheckpointError::malformed(&self.file, format_args!("`{key}` {cause}"))
    }

    pub fn unsupported(&self, key: &str, value: impl Display, supported: impl Display) -> CheckpointError {
        let cause = format_args!("`{key}` is `{value}`, which is unsupported; lowbit reads {supported}");
        CheckpointError::unsupported(&self.file, cause)
    }

    fn typed<'a, T>(
        &'a self,
        key: &str,
        wanted: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let converted =
            |value| convert(value).ok_or_else(|| self.malformed(key, format_args!("must be {wanted}")));
        self.values.get(key).map(converted).transpose()
    }
}

struct ValueReader<'r, 'a> {
    cursor: &'r mut Cursor<'a>,
    key: &'a str,
    items_left: &'r mut usize,
}

impl ValueReader<'_, '_> {
    fn value(&mut self, kind: u32, depth: usize) -> Result<Value> {
        let (key, size) = (self.key, self.bytes_of(kind)?);
        let what = format_args!("the value of `{key}`");
        if kind == ARRAY {
            return self.pass_over_array(depth).map(|()| Value::PassedOver);
        }
        if kind == STRING {
            let bytes = self.cursor.string(what)?;
            let is_kept = depth == 0 && bytes.len() <= LONGEST_TEXT;
            return Ok(if is_kept {
                Value::Text(String::from_utf8_lossy(bytes).into())
            } else {
                Value::PassedOver
            });
        }
        let mut bytes = [0; 8];
        bytes[..size].copy_from_slice(self.cursor.take(size as u64, what)?);
        let (bits, spare) = (u64::from_le_bytes(bytes), 64 - 8 * size);
        Ok(match kind {
            1 | 3 | 5 | 11 => Value::Integer(((bits << spare) as i64 >> spare).into()),
            6 => Value::Float(f32::from_bits(bits as u32).into()),
            7 => Value::Bool(bits != 0),
            12 => Value::Float(f64::from_bits(bits)),
            _ => Value::Integer(bits.into()),
        })
    }

    fn pass_over_array(&mut self, depth: usize) -> Result<()> {
        let key = self.key;
        if depth == DEEPEST_ARRAY {
            return Err(self.cursor.malformed(format_args!("`{key}` has arrays over {DEEPEST_ARRAY} deep")));
        }
        let kind = self.cursor.u32(format_args!("the type of the items of `{key}`"))?;
        let (size, what) = (self.bytes_of(kind)?, format_args!("the length of `{key}`"));
        if kind != STRING && kind != ARRAY {
            let count = self.cursor.count(what, size, usize::MAX)?;
            return self.cursor.take((count * size) as u64, what).map(drop);
        }
        let count = self.cursor.count(what, size, *self.items_left)?;
        *self.items_left -= count;
        (0..count).try_for_each(|_| self.value(kind, depth + 1).map(drop))
    }

    fn bytes_of(&self, kind: u32) -> Result<usize> {
        let unknown =
            || self.cursor.malformed(format_args!("`{}` has the unknown value type {kind}", self.key));
        VALUE_BYTES.get(kind as usize).copied().ok_or_else(unknown)
    }
}
