"""Jinja sources: the plain template, the extension that adds tool calls, and fixed dates."""

import json
import re
from datetime import date

PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
)
"""For a model without a usable template. Messages end with the end token, which no text yields."""

# It uses only the Jinja that llama.cpp implements too.
_TOOL_EXTENSION = r"""
{%- set rewritten = namespace(messages=[], role='', content='') -%}
{%- if tools -%}
  {%- set rewritten.role = 'system' -%}
  {%- set rewritten.content = 'You can call these tools:\n<tools>\n' -%}
  {%- for tool in tools -%}
    {%- set rewritten.content = rewritten.content + (tool | tojson) + '\n' -%}
  {%- endfor -%}
  {%- set rewritten.content = rewritten.content + '</tools>\nWrite each call as\n<tool_call>\n'
    + '{"name": NAME, "arguments": OBJECT}\n</tool_call>' -%}
{%- endif -%}
{%- for message in messages -%}
  {%- set current = namespace(role=message.role, content=message.content or '') -%}
  {%- if message.role == 'tool' -%}
    {%- set current.role = 'user' -%}
    {%- set current.content = '<tool_response>\n' + current.content + '\n</tool_response>' -%}
  {%- endif -%}
  {%- for call in message.tool_calls or [] -%}
    {%- set arguments = call.function.arguments -%}
    {%- set current.content = current.content + ('\n' if current.content else '')
      + '<tool_call>\n{"name": ' + (call.function.name | tojson) + ', "arguments": '
      + (arguments if arguments is string else (arguments | tojson)) + '}\n</tool_call>' -%}
  {%- endfor -%}
  {%- if rewritten.role == 'system' and loop.first and current.role == 'system' -%}
    {%- set current.content = current.content + '\n\n' + rewritten.content -%}
  {%- elif rewritten.role == 'user' and current.role == 'user' -%}
    {%- set current.content = rewritten.content + '\n' + current.content -%}
  {%- elif rewritten.role == 'system' and current.role == 'user' and SYSTEM_ROLE == 'user' -%}
    {%- set current.content = rewritten.content + '\n\n' + current.content -%}
  {%- elif rewritten.role -%}
    {%- set role = SYSTEM_ROLE if rewritten.role == 'system' else rewritten.role -%}
    {%- set rewritten.messages = rewritten.messages
      + [{'role': role, 'content': rewritten.content}] -%}
  {%- endif -%}
  {%- set rewritten.role = current.role -%}
  {%- set rewritten.content = current.content -%}
{%- endfor -%}
{%- set messages = rewritten.messages + [{'role': rewritten.role, 'content': rewritten.content}] -%}
{%- set tools = none %}
""".lstrip()

_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")


def add_tool_calls(template: str, has_system_role: bool) -> str:
    """Return a template that puts tools, calls and results into the messages of `template`.

    The syntax is Hermes's. Unless `has_system_role`, the system prompt starts the user's message.
    """
    system_role = "'system'" if has_system_role else "'user'"
    return _TOOL_EXTENSION.replace("SYSTEM_ROLE", system_role) + template


def fix_date(template: str, day: date) -> str:
    """Return `template` with `day` in place of the current date."""
    return _DATE_CALL.sub(lambda call: json.dumps(day.strftime(call[2])), template)
