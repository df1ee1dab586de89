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
    /// A dictionary lists each key and then its value.
    Dictionary(Vec<Id>),
    /// A Python name, with its module.
    Name(String),
    /// A call that was noted and not made: what is called, and the tuple of its arguments.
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
/// A module's name, or a name within it, must end within this many bytes.
const MAX_LINE_BYTES: usize = 256;

/// The instructions that protocols 2 to 5 use for plain data, under the names that Python's `pickle` gives them.
mod op {
    pub const PROTO: u8 = 0x80;
    pub const FRAME: u8 = 0x95;
    pub const STOP: u8 = b'.';
    pub const MARK: u8 = b'(';

    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const MEMOIZE: u8 = 0x94;
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';

    pub const APPEND: u8 = b'a';
    pub const APPENDS: u8 = b'e';
    pub const SETITEM: u8 = b's';
    pub const SETITEMS: u8 = b'u';
    pub const BUILD: u8 = b'b';

    pub const NONE: u8 = b'N';
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const BINFLOAT: u8 = b'G';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const BININT: u8 = b'J';
    pub const LONG1: u8 = 0x8a;
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const BINUNICODE: u8 = b'X';

    pub const EMPTY_TUPLE: u8 = b')';
    pub const EMPTY_LIST: u8 = b']';
    pub const EMPTY_DICT: u8 = b'}';
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE2: u8 = 0x86;
    pub const TUPLE3: u8 = 0x87;
    pub const TUPLE: u8 = b't';

    pub const GLOBAL: u8 = b'c';
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const REDUCE: u8 = b'R';
    pub const BINPERSID: u8 = b'Q';
}

/// A pickle is a program for a stack machine. Each of this one's methods returns `None` if the program is malformed.
#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    objects: Vec<Object>,
    stack: Vec<Id>,
    /// The heights of the stack at which the unfinished lists of items begin.
    marks: Vec<usize>,
    /// The objects that later instructions may refer to, by a key.
    memo: HashMap<usize, Id>,
}

/// Parses a pickle, in which only the Python names that `is_allowed` accepts may appear.
pub fn parse(bytes: &[u8], is_allowed: fn(&str) -> bool) -> Result<Pickle> {
    let mut machine = Machine {
        rest: bytes,
        ..Machine::default()
    };
    let malformed = || error!(Input, "its pickle is malformed");
    loop {
        let opcode = machine.take(1).ok_or_else(malformed)?[0];
        if opcode == op::STOP {
            return Ok(Pickle {
                root: machine.stack.pop().ok_or_else(malformed)?,
                objects: machine.objects,
            });
        }
        let next_id = machine.objects.len();
        machine.step(opcode).ok_or_else(malformed)?;
        if let Some(Object::Name(name)) = machine.objects.get(next_id) {
            ensure!(
                name == ORDERED_DICT || is_allowed(name),
                Unsupported,
                "its pickle asks for {name:?}, and hexquant runs no code from a checkpoint"
            );
        }
    }
}

impl<'a> Machine<'a> {
    /// Runs one instruction.
    fn step(&mut self, opcode: u8) -> Option<()> {
        match opcode {
            // Neither the protocol's number nor a frame's length matters here.
            op::PROTO => self.skip(1)?,
            op::FRAME => self.skip(8)?,
            op::MARK => self.marks.push(self.stack.len()),
            op::BINPUT | op::LONG_BINPUT | op::MEMOIZE => {
                let key = self.memo_key(opcode)?;
                let top = *self.stack.last()?;
                self.memo.insert(key, top);
            }
            op::BINGET | op::LONG_BINGET => {
                let key = self.memo_key(opcode)?;
                let id = *self.memo.get(&key)?;
                self.stack.push(id);
            }
            op::APPEND | op::SETITEM | op::APPENDS | op::SETITEMS => {
                let items = match opcode {
                    op::APPEND => self.pop(1)?,
                    op::SETITEM => self.pop(2)?,
                    _ => self.pop_to_mark()?,
                };
                match self.top()? {
                    Object::Sequence(all) | Object::Dictionary(all) => all.extend(items),
                    _ => return None,
                }
            }
            // This gives a state dict attributes, which hold no weights.
            op::BUILD => {
                self.stack.pop()?;
                if !matches!(self.top()?, Object::Dictionary(_)) {
                    return None;
                }
            }
            _ => {
                let object = self.make_object(opcode)?;
                self.stack.push(self.objects.len());
                self.objects.push(object);
            }
        }
        Some(())
    }

    /// Runs one of the instructions that make a new object.
    fn make_object(&mut self, opcode: u8) -> Option<Object> {
        let object = match opcode {
            op::NONE | op::NEWTRUE | op::NEWFALSE => Object::Other,
            op::BINFLOAT => {
                self.skip(size_of::<f64>())?;
                Object::Other
            }
            op::BININT1 => Object::Integer(self.unsigned(1)? as i64),
            op::BININT2 => Object::Integer(self.unsigned(2)? as i64),
            op::BININT => Object::Integer(self.signed(4)?),
            op::LONG1 => {
                let len = self.unsigned(1)?;
                Object::Integer(self.signed(len)?)
            }
            op::SHORT_BINUNICODE => Object::Text(self.text(1)?.into()),
            op::BINUNICODE => Object::Text(self.text(4)?.into()),
            op::EMPTY_TUPLE | op::EMPTY_LIST => Object::Sequence(Vec::new()),
            op::EMPTY_DICT => Object::Dictionary(Vec::new()),
            op::TUPLE1 => Object::Sequence(self.pop(1)?),
            op::TUPLE2 => Object::Sequence(self.pop(2)?),
            op::TUPLE3 => Object::Sequence(self.pop(3)?),
            op::TUPLE => Object::Sequence(self.pop_to_mark()?),
            op::GLOBAL => {
                let module = self.line()?;
                let name = self.line()?;
                Object::Name(format!("{module}.{name}"))
            }
            op::STACK_GLOBAL => {
                let name = self.stack.pop()?;
                let module = self.stack.pop()?;
                match (&self.objects[module], &self.objects[name]) {
                    (Object::Text(module), Object::Text(name)) => {
                        Object::Name(format!("{module}.{name}"))
                    }
                    _ => return None,
                }
            }
            op::REDUCE => {
                let arguments = self.stack.pop()?;
                let callee = self.stack.pop()?;
                match &self.objects[callee] {
                    Object::Name(name) if name == ORDERED_DICT => Object::Dictionary(Vec::new()),
                    _ => Object::Call(callee, arguments),
                }
            }
            op::BINPERSID => Object::Persistent(self.stack.pop()?),
            _ => return None,
        };
        Some(object)
    }

    fn memo_key(&mut self, opcode: u8) -> Option<usize> {
        match opcode {
            op::BINPUT | op::BINGET => self.unsigned(1),
            op::LONG_BINPUT | op::LONG_BINGET => self.unsigned(4),
            _ => Some(self.memo.len()),
        }
    }

    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..len)
    }

    fn skip(&mut self, len: usize) -> Option<()> {
        self.take(len)?;
        Some(())
    }

    fn line(&mut self) -> Option<&'a str> {
        let mut nearby = self.rest.iter().take(MAX_LINE_BYTES);
        let len = nearby.position(|&byte| byte == b'\n')?;
        let line = self.take(len)?;
        self.skip(1)?;
        str::from_utf8(line).ok()
    }

    /// Reads a text whose length comes first, in `prefix_bytes` bytes.
    fn text(&mut self, prefix_bytes: usize) -> Option<&'a str> {
        let len = self.unsigned(prefix_bytes)?;
        str::from_utf8(self.take(len)?).ok()
    }

    /// Reads a little-endian integer of `len` bytes.
    fn unsigned(&mut self, len: usize) -> Option<usize> {
        let mut value = 0;
        for &byte in self.take(len)?.iter().rev() {
            value = value << 8 | usize::from(byte);
        }
        Some(value)
    }

    /// Reads a little-endian integer of `len` bytes, in two's complement.
    fn signed(&mut self, len: usize) -> Option<i64> {
        if len > size_of::<i64>() {
            return None;
        }
        let bytes = self.take(len)?;
        let is_negative = bytes.last().is_some_and(|&top| (top as i8) < 0);
        let mut value = if is_negative { -1 } else { 0 };
        for &byte in bytes.iter().rev() {
            value = value << 8 | i64::from(byte);
        }
        Some(value)
    }

    fn top(&mut self) -> Option<&mut Object> {
        let id = *self.stack.last()?;
        Some(&mut self.objects[id])
    }

    fn pop(&mut self, count: usize) -> Option<Vec<Id>> {
        let first = self.stack.len().checked_sub(count)?;
        Some(self.stack.split_off(first))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let mark = self.marks.pop()?;
        let count = self.stack.len().checked_sub(mark)?;
        self.pop(count)
    }
}
