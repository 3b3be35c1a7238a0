//! Too few file descriptors. The limit is the whole process's, so this file has one test.

#![allow(clippy::disallowed_methods)]

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::sync::Arc;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use ringfeed_protocol::spec::{Recipe, StreamSpec};
use serde_json::json;

/// The names of all samples, once each has been loaded.
fn samples(recipe: &Recipe) -> Result<Vec<String>, String> {
    let index = Arc::new(ringfeed_data::index(recipe).map_err(|error| error.to_string())?);
    let source = ringfeed_data::open(recipe, index.clone()).map_err(|error| error.to_string())?;
    let all = Vec::from_iter(0..source.len());
    ringfeed_data::profile(recipe, index, &all)?;
    Ok(all.into_iter().map(|sample| source.name(sample)).collect())
}

#[test]
fn too_few_descriptors_are_named_and_never_shorten_a_listing() {
    let temp = tempfile::tempdir().unwrap();
    let top = temp.path().canonicalize().unwrap();
    // SAFETY: no other thread of this process uses the environment.
    unsafe { std::env::set_var("XDG_CACHE_HOME", top.join("cache")) };
    for class in 0..6 {
        let folder = top.join(format!("data/{class}/deep"));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("1.jpg"), "ab").unwrap();
        symlink("deep", folder.with_file_name("album.jpg")).unwrap();
        symlink("..", folder.with_file_name("up")).unwrap();
    }
    setrlimit(Resource::RLIMIT_NOFILE, 128, getrlimit(Resource::RLIMIT_NOFILE).unwrap().1).unwrap();

    let images = json!({"kind": "image_folder", "path": "d*"});
    let tokens = json!({"kind": "tokens", "path": "data/**/*1.jpg", "dtype": "uint8", "length": 1});
    for (source, is_confined) in
        [(&images, false), (&images, true), (&tokens, false), (&tokens, true)]
    {
        let spec = json!({"source": source, "batch": {"size": 1}});
        let mut recipe = StreamSpec::parse(&spec, top.clone()).unwrap().recipe;
        if is_confined {
            recipe.confine(std::slice::from_ref(&top));
        }
        let whole = samples(&recipe).unwrap();
        assert_eq!(whole.len(), 12);
        for (free, is_cached) in (0..14).flat_map(|free| [(free, true), (free, false)]) {
            if !is_cached {
                let _ = fs::remove_dir_all(top.join("cache/ringfeed"));
            }
            let mut held = Vec::from_iter(std::iter::from_fn(|| File::open("/").ok()));
            held.truncate(held.len() - free);
            let outcome = samples(&recipe);
            drop(held);
            match outcome {
                Ok(found) => assert!(free > 0 && found == whole, "{free} free: {found:?}"),
                Err(error) => assert!(error.contains("Too many open files"), "{error}"),
            }
            assert_eq!(samples(&recipe).unwrap(), whole);
        }
    }
}
