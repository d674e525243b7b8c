//! One shard as a Tantivy index: its schema, its writes, and reading a document back.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::anyhow;
use shardwire::bulk::{CopyGuard, Item, PageStamp};
use shardwire::{Bytes, CallContext, Code, Failure};
use tantivy::query::QueryParser;
use tantivy::schema::{
    FAST, Field, INDEXED, IndexRecordOption, STORED, STRING, Schema, TEXT, Value as _,
};
use tantivy::{
    DocAddress, DocSet, Index, IndexReader, IndexSettings, ReloadPolicy, Searcher, TERMINATED,
    TantivyDocument, TantivyError, Term,
};

use super::disk::Disk;
use super::query::{self, ParsedQuery};
use super::writer::{Writer, WriterSlots};
use super::{files, folder, still_wanted};
use crate::document::{MAX_ID_BYTES, Object, Value};
use crate::mapping::{FieldType, Mapping};

pub const ID: &str = "_id";
pub const SOURCE: &str = "_source";

/// Hits are read in rank order, which jumps all over the document store. So its blocks are small,
/// and few of them are cached.
const STORE_BLOCK_BYTES: usize = 4096;
const CACHED_STORE_BLOCKS: usize = 4;

pub struct Shard {
    /// Tells this copy from any other of the shard.
    pub copy_id: String,
    pub folder: PathBuf,
    schema: Schema,
    reader: IndexReader,

    writing: Mutex<Writing>,
    parser: QueryParser,
    id: Field,
    source: Field,
    text: Field,
}

/// These share one lock, so that pages are stored in the order in which they are admitted.
struct Writing {
    guard: CopyGuard,
    writer: Writer,
}

/// What the items of one bulk request have in common.
pub struct Page<'a> {
    pub call: &'a CallContext,
    pub stamp: PageStamp,
    pub is_json: bool,
    pub mapping: &'a Mapping,
}

impl Shard {
    pub fn open(
        number: u32,
        path: &Path,
        mapping: &Mapping,
        slots: &WriterSlots,
    ) -> anyhow::Result<Self> {
        let mut schema = Schema::builder();
        let id = schema.add_text_field(ID, STRING | FAST);
        let source = schema.add_bytes_field(SOURCE, STORED);
        let text = schema.add_text_field("_text", TEXT);
        let mut searched = vec![text];
        for (name, kind) in mapping.fields() {
            let field = match kind {
                FieldType::I64 => schema.add_i64_field(name, INDEXED | FAST),
                FieldType::F64 => schema.add_f64_field(name, INDEXED | FAST),
                FieldType::Keyword => schema.add_text_field(name, STRING | FAST),
                FieldType::Text => schema.add_text_field(name, TEXT),
            };
            searched.extend((kind == FieldType::Text).then_some(field));
        }
        folder::prepare_shard(path)?;

        let settings =
            IndexSettings { docstore_blocksize: STORE_BLOCK_BYTES, ..IndexSettings::default() };
        let (disk, schema) = (Disk::open(path)?, schema.build());
        let explain = |error| match (disk.failure(), error) {
            (Some(failure), _) => anyhow!(failure),
            (None, TantivyError::DataCorruption(_)) => anyhow!(
                "a file such as meta.json is damaged, or has a byte order mark; {}",
                files::ADVICE
            ),
            (None, error) => anyhow!("{error}; if one of its files is damaged, {}", files::ADVICE),
        };
        let index = Index::builder().schema(schema.clone()).settings(settings);
        let index = index.open_or_create(disk.clone()).map_err(explain)?;
        files::check_at_start(&index, path)?;
        let reader = index.reader_builder().reload_policy(ReloadPolicy::Manual);
        let reader =
            reader.doc_store_cache_num_blocks(CACHED_STORE_BLOCKS).try_into().map_err(explain)?;
        files::check_counts(&reader.searcher())?;
        let (parser, copy_id) = (QueryParser::for_index(&index, searched), folder::copy_id(path)?);
        let writing = Mutex::new(Writing {
            guard: CopyGuard::new(number, &copy_id),
            writer: Writer::new(index, disk, slots.clone()),
        });
        Ok(Self {
            copy_id,
            folder: path.to_owned(),
            schema,
            reader,
            writing,
            parser,
            id,
            source,
            text,
        })
    }

    pub fn snapshot(&self) -> Searcher {
        self.reader.searcher()
    }

    /// What the node serves and what a restart would, with no page stored between the two.
    pub fn served_and_stored(&self) -> anyhow::Result<(Searcher, Searcher)> {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        Ok((self.snapshot(), files::reopen(&self.folder, &self.schema)?))
    }

    pub fn parse(&self, snapshot: &Searcher, text: &str) -> Result<ParsedQuery, Failure> {
        query::parse(&self.parser, snapshot, text)
    }

    /// Gives each item's outcome. Those that are `Ok` are durable and searchable.
    pub fn store(&self, items: &[&Item], page: &Page<'_>) -> Vec<Result<(), Failure>> {
        let mut outcomes = vec![Ok(()); items.len()];
        let documents = items.iter().zip(&mut outcomes).filter_map(|(item, outcome)| {
            let refuse = |cause| *outcome = Err(Failure::permanent(Code::INVALID_DOCUMENT, cause));
            self.build(item, page).map_err(refuse).ok()
        });
        if let Err(failure) = self.write(documents, page) {
            let good = outcomes.iter_mut().filter(|outcome| outcome.is_ok());
            good.for_each(|outcome| *outcome = Err(failure.clone()));
        }
        outcomes
    }

    pub fn close_idle_writer(&self) {
        if let Ok(mut writing) = self.writing.try_lock() {
            writing.writer.close_if_idle();
        }
    }

    pub fn source(&self, snapshot: &Searcher, id: &[u8]) -> tantivy::Result<Option<Bytes>> {
        let Ok(id) = str::from_utf8(id) else { return Ok(None) };
        let term = Term::from_field_text(self.id, id);
        for (ordinal, segment) in (0..).zip(snapshot.segment_readers()) {
            let postings =
                segment.inverted_index(self.id)?.read_postings(&term, IndexRecordOption::Basic)?;
            let Some(mut postings) = postings else { continue };
            while postings.doc() != TERMINATED && segment.is_deleted(postings.doc()) {
                postings.advance();
            }
            if postings.doc() != TERMINATED {
                let document: TantivyDocument =
                    snapshot.doc(DocAddress::new(ordinal, postings.doc()))?;
                return Ok(document
                    .get_first(self.source)
                    .and_then(|value| value.as_bytes())
                    .map(Bytes::copy_from_slice));
            }
        }
        Ok(None)
    }

    fn write(
        &self,
        documents: impl Iterator<Item = (Term, TantivyDocument)>,
        page: &Page<'_>,
    ) -> Result<(), Failure> {
        let Writing { guard, writer } =
            &mut *self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        self.writing.clear_poison();
        // A cancelled page is not stored, since its repeat may be waiting for the lock. This also
        // stops most late pages of senders that are too old to number them.
        still_wanted(page.call)?;
        guard.admit(&page.stamp)?;
        let mut documents = documents.peekable();
        if documents.peek().is_none() {
            return Ok(());
        }
        let committed = writer.commit(documents);
        let stored =
            committed.and_then(|()| self.reader.reload().map_err(|error| writer.explain(&error)));
        stored.map_err(|cause| {
            tracing::error!(cause, "a page was not stored");
            Failure::temporary(Code::INTERNAL, format!("the node cannot store it: {cause}"))
        })
    }

    fn build(&self, item: &Item, page: &Page<'_>) -> Result<(Term, TantivyDocument), String> {
        let id = str::from_utf8(item.id()).ok().filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()));
        let id = id.ok_or(format!("its id is not UTF-8 of 1 to {MAX_ID_BYTES} bytes"))?;
        let line = str::from_utf8(item.source()).map_err(|_| "it is not UTF-8")?;
        let mut document = TantivyDocument::new();
        document.add_text(self.id, id);
        document.add_bytes(self.source, item.source());
        if page.is_json {
            for (name, value) in Object::parse(line)?.values(page.mapping)? {
                let field =
                    name.and_then(|name| self.schema.get_field(name).ok()).unwrap_or(self.text);
                match value {
                    Value::I64(number) => document.add_i64(field, number),
                    Value::F64(number) => document.add_f64(field, number),
                    Value::Text(text) => document.add_text(field, text),
                }
            }
        } else {
            document.add_text(self.text, line);
        }
        Ok((Term::from_field_text(self.id, id), document))
    }
}
