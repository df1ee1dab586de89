//! Reads a pickle as data. Nothing is imported or called: a call is only noted, and only known names may appear.
//!
//! Objects live in one list and refer to each other by index, so that cycles, sharing and depth cost nothing.

use std::collections::HashMap;

use crate::{Result, ensure, error};

pub type Id = usize;

#[derive(Debug)]
pub enum Object {
    Integer(i64),
    Text(String),
    /// A tuple or a list.
    Sequence(Vec<Id>),
    /// Keys and values, in turn.
    Dictionary(Vec<Id>),
    /// A Python name, with its module.
    Name(String),
    Call(Id, Id),
    /// A reference to something outside the pickle.
    Persistent(Id),
    /// `None`, a boolean or a float, none of which we need.
    Other,
}

pub struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
}

const ORDERED_DICT: &str = "collections.OrderedDict";

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

pub fn parse(bytes: &[u8], is_allowed: fn(&str) -> bool) -> Result<Pickle> {
    let mut machine = Machine {
        rest: bytes,
        ..Machine::default()
    };
    loop {
        let malformed = || error!(Input, "its pickle is malformed");
        let (opcode, count) = (
            machine.take(1).ok_or_else(malformed)?[0],
            machine.objects.len(),
        );
        if opcode == b'.' {
            return Ok(Pickle {
                root: machine.stack.pop().ok_or_else(malformed)?,
                objects: machine.objects,
            });
        }
        machine.step(opcode).ok_or_else(malformed)?;
        if let Some(Object::Name(name)) = machine.objects.get(count) {
            ensure!(
                name == ORDERED_DICT || is_allowed(name),
                Unsupported,
                "its pickle asks for {name:?}, and hexquant runs no code from a checkpoint"
            );
        }
    }
}

impl<'a> Machine<'a> {
    /// Runs one instruction of those that protocols 2 to 5 use for plain data, or fails.
    fn step(&mut self, opcode: u8) -> Option<()> {
        let object = match opcode {
            // PROTO and FRAME
            0x80 => return self.take(1).map(drop),
            0x95 => return self.take(8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Some(());
            }
            // BINPUT, LONG_BINPUT and MEMOIZE
            b'q' | b'r' | 0x94 => {
                let key = if opcode == 0x94 {
                    self.memo.len()
                } else {
                    self.unsigned(width(opcode == b'q'))?
                };
                self.memo.insert(key, *self.stack.last()?);
                return Some(());
            }
            // BINGET and LONG_BINGET
            b'h' | b'j' => {
                let key = self.unsigned(width(opcode == b'h'))?;
                return self.memo.get(&key).map(|&id| self.stack.push(id));
            }
            // APPEND, SETITEM, APPENDS and SETITEMS
            b'a' | b's' | b'e' | b'u' => {
                let items = match opcode {
                    b'a' => self.pop(1)?,
                    b's' => self.pop(2)?,
                    _ => self.pop_to_mark()?,
                };
                let (Object::Sequence(all) | Object::Dictionary(all)) =
                    &mut self.objects[*self.stack.last()?]
                else {
                    return None;
                };
                all.extend(items);
                return Some(());
            }
            // BUILD, by which a state dict gets attributes that hold no weights
            b'b' => {
                self.stack.pop()?;
                return matches!(self.objects[*self.stack.last()?], Object::Dictionary(_))
                    .then_some(());
            }
            b'N' | 0x88 | 0x89 => Object::Other,
            b'G' => self.take(8).map(|_| Object::Other)?,
            b'K' => Object::Integer(self.unsigned(1)? as i64),
            b'M' => Object::Integer(self.unsigned(2)? as i64),
            b'J' => Object::Integer(self.signed(4)?),
            0x8a => Object::Integer(self.unsigned(1).and_then(|len| self.signed(len))?),
            b'X' | 0x8c => {
                let len = self.unsigned(width(opcode == 0x8c))?;
                Object::Text(str::from_utf8(self.take(len)?).ok()?.into())
            }
            b')' | b']' => Object::Sequence(Vec::new()),
            0x85..=0x87 => Object::Sequence(self.pop(usize::from(opcode) - 0x84)?),
            b't' => Object::Sequence(self.pop_to_mark()?),
            b'}' => Object::Dictionary(Vec::new()),
            // GLOBAL and STACK_GLOBAL
            b'c' => Object::Name(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => match Vec::from_iter(self.pop(2)?.iter().map(|&id| &self.objects[id]))[..] {
                [Object::Text(module), Object::Text(name)] => {
                    Object::Name(format!("{module}.{name}"))
                }
                _ => return None,
            },
            // REDUCE
            b'R' => {
                let (arguments, callee) = (self.stack.pop()?, self.stack.pop()?);
                match &self.objects[callee] {
                    Object::Name(name) if name == ORDERED_DICT => Object::Dictionary(Vec::new()),
                    _ => Object::Call(callee, arguments),
                }
            }
            b'Q' => Object::Persistent(self.stack.pop()?),
            _ => return None,
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Some(())
    }

    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..len)
    }

    fn line(&mut self) -> Option<&'a str> {
        let len = self.rest.iter().take(256).position(|&byte| byte == b'\n')?;
        str::from_utf8(&self.take(len + 1)?[..len]).ok()
    }

    fn unsigned(&mut self, len: usize) -> Option<usize> {
        Some(
            self.take(len)?
                .iter()
                .rfold(0, |value, &byte| value << 8 | usize::from(byte)),
        )
    }

    fn signed(&mut self, len: usize) -> Option<i64> {
        let bytes = self.take(len).filter(|bytes| bytes.len() <= 8)?;
        let sign = bytes.last().map_or(0, |&top| i64::from(top as i8 >> 7));
        Some(
            bytes
                .iter()
                .rfold(sign, |value, &byte| value << 8 | i64::from(byte)),
        )
    }

    fn pop(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let mark = self.marks.pop()?;
        self.pop(self.stack.len().checked_sub(mark)?)
    }
}

/// The bytes of an operand that has a short form and a long one.
fn width(short: bool) -> usize {
    if short { 1 } else { 4 }
}
