/* Reading a request's members.  Each function leaves its target alone if the member is absent or null. */
#pragma once

#include "api/job.h"

int bolt_field_flag(bool *target, const json_t *object, const char *key, struct bolt_error *e);
int bolt_field_count(uint32_t *target, const json_t *object, const char *key, uint32_t most, struct bolt_error *e);

/* All that the protocols spell alike, or that cannot be confused: sampling, limits, stops, thinking and the like. */
int bolt_fields_read(struct bolt_job *job, struct bolt_error *e);

/* {type: text | json_object | json_schema}, with the schema beside that or under "json_schema". */
int bolt_fields_format(struct bolt_job *job, const json_t *format, struct bolt_error *e);

/* A word or an object, in any of the three protocols' spellings. */
int bolt_fields_tool_choice(struct bolt_job *job, struct bolt_error *e);

/* The text of a string, or of a list of parts, with `between` between those.  NULL if a part is not text. */
json_t *bolt_content_text(const json_t *content, const char *between, struct bolt_error *e);
/* The same; but if there are images or videos, a list of those and of the texts around them. */
json_t *bolt_content_parts(const json_t *content, const char *between, struct bolt_error *e);

/* Adds to the job's conversation, and takes the message's reference.  Leading system messages become one. */
int bolt_job_add_message(struct bolt_job *job, json_t *message, struct bolt_error *e);
/* Adds {role, content} unless `content` is absent. */
int bolt_job_add_text(struct bolt_job *job, const char *role, const json_t *content, const char *between,
                      struct bolt_error *e);
/* {name, description, parameters}, from a tool that keeps the last under `schema_key`. */
int bolt_job_add_tool(struct bolt_job *job, const json_t *tool, const char *schema_key, struct bolt_error *e);

/* In completions.c. */
int bolt_ids_from_json(struct bolt_ids *ids, const json_t *list, uint32_t vocab, struct bolt_error *e);

/* In openai.c: what OpenAI's three protocols share. */
json_t *bolt_openai_error(int status, const char *message);
/* The members that every completion has, and with `final` its usage and timings; then `choices`, which is taken. */
json_t *bolt_openai_completion(const struct bolt_job *job, const char *prefix, const char *object, json_t *choices,
                               bool final);
const char *bolt_openai_finish(const struct bolt_job *job);
/* The next of those that have not been sent; or NULL. */
const struct bolt_scored *bolt_job_next_scored(struct bolt_job *job);
json_t *bolt_json_logprob(float logprob);
