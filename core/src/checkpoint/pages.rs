//! Lets the zip library, which reads at once, use a source that must be waited for. A read of bytes that
//! are not here yet fails; they are fetched, and the whole call is made again.

use std::cell::{Cell, RefCell};
use std::io::{self, Read, Seek, SeekFrom};

use zip::result::ZipResult;

use crate::io::Source;
use crate::{Result, error};

/// The zip's directory is at its end, and is read at once.
const TAIL_BYTES: u64 = 2_000_000;

pub struct Pages<'a> {
    source: &'a dyn Source,
    fetched: RefCell<Vec<(u64, Vec<u8>)>>,
    wanted: Cell<Option<u64>>,
}

pub struct Cursor<'a> {
    pages: &'a Pages<'a>,
    position: u64,
}

impl<'a> Pages<'a> {
    pub async fn new(source: &'a dyn Source) -> Result<Self> {
        let start = source.size().saturating_sub(TAIL_BYTES);
        let tail = source.read(start, (source.size() - start) as usize).await?;
        Ok(Self {
            source,
            fetched: RefCell::new(vec![(start, tail)]),
            wanted: Cell::new(None),
        })
    }

    pub fn cursor(&self) -> Cursor<'_> {
        Cursor {
            pages: self,
            position: 0,
        }
    }

    pub async fn complete<T>(&self, mut call: impl FnMut() -> ZipResult<T>) -> Result<T> {
        const PAGE_BYTES: u64 = 4096;
        self.fetched.borrow_mut().truncate(1);
        // The library would search the whole of a truncated file for a directory.
        for _ in 0..8 {
            let result = call();
            match (self.wanted.take(), result) {
                (Some(start), _) => {
                    let page = self
                        .source
                        .read(start, PAGE_BYTES.min(self.source.size() - start) as usize)
                        .await?;
                    self.fetched.borrow_mut().push((start, page));
                }
                (None, Ok(value)) => return Ok(value),
                (None, Err(_)) => break,
            }
        }
        Err(error!(
            Input,
            "it is truncated, or is not the zip that PyTorch 1.6 and later save"
        ))
    }
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.position >= self.pages.source.size() {
            return Ok(0);
        }
        let fetched = self.pages.fetched.borrow();
        let holds = |(start, page): &&(u64, Vec<u8>)| {
            (*start..start + page.len() as u64).contains(&self.position)
        };
        let Some((start, page)) = fetched.iter().find(holds) else {
            self.pages
                .wanted
                .set(self.pages.wanted.get().or(Some(self.position)));
            return Err(io::ErrorKind::WouldBlock.into());
        };
        let count = (&page[(self.position - start) as usize..]).read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let position = match target {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.pages.source.size().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
