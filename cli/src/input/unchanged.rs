//! Reads a file as it was when it was opened, or fails. No byte of another text is handed out.

use std::fs::File;
use std::io::{self, BufRead, Read, Seek, SeekFrom};

use shardwire::{Code, Failure};

const BLOCK_BYTES: u64 = 64 << 10;

pub struct UnchangedFile {
    file: File,
    /// What is appended later is left out. Reading on could make two lines of one that grows.
    length: u64,
    /// One for each block.
    checksums: Vec<u32>,
    offset: u64,
    /// The block that `offset` lies in, or nothing if that is yet to be read.
    block: Vec<u8>,
}

impl UnchangedFile {
    /// Reads the whole file once.
    pub fn new(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        let mut new = Self { file, length, checksums: Vec::new(), offset: 0, block: Vec::new() };
        for number in 0..length.div_ceil(BLOCK_BYTES) {
            let block = new.read_block(number)?;
            new.checksums.push(crc32fast::hash(&block));
        }
        Ok(new)
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn go_to(&mut self, offset: u64) {
        self.offset = offset;
        self.block.clear();
    }

    fn read_block(&mut self, number: u64) -> io::Result<Vec<u8>> {
        let start = self.file.seek(SeekFrom::Start(number * BLOCK_BYTES))?;
        let mut block = vec![0; BLOCK_BYTES.min(self.length - start) as usize];
        match self.file.read_exact(&mut block) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(changed("cut short")),
            read => read.map(|()| block),
        }
    }
}

impl BufRead for UnchangedFile {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.offset >= self.length {
            return Ok(&[]);
        }
        if self.block.is_empty() {
            let number = self.offset / BLOCK_BYTES;
            let block = self.read_block(number)?;
            if crc32fast::hash(&block) != self.checksums[number as usize] {
                return Err(changed("rewritten"));
            }
            self.block = block;
        }
        Ok(&self.block[(self.offset % BLOCK_BYTES) as usize..])
    }

    fn consume(&mut self, count: usize) {
        self.offset += count as u64;
        if self.offset.is_multiple_of(BLOCK_BYTES) {
            self.block.clear();
        }
    }
}

impl Read for UnchangedFile {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(into).inspect(|&count| self.consume(count))
    }
}

fn changed(how: &str) -> io::Error {
    let message = format!("the file was {how} during the load; load it again when it is complete");
    io::Error::other(Failure::permanent(Code::CONFLICT, message))
}
