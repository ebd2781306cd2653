sources:
  - name: raw
    tables:
      - name: order_lines
        identifier: lines
        columns:
          - name: line_id
            data_tests: [unique, not_null]
          - name: customer_id
            data_tests:
              - relationships: {arguments: {to: "ref('customers')", field: id}}

models:
  - name: orders
    config: {alias: fct_orders}
    data_tests:
      - unique: {name: unique_expression, arguments: {column_name: "zip || line_id"}}
    columns:
      - name: line_id
        data_tests: [unique, not_null]
      - name: zip
        data_tests:
          - unique: {name: unique_open_zip, config: {where: "status = 'open'"}}
      - name: city
        data_tests:
          - not_null
          - accepted_values: {name: known_city, arguments: {values: [Ashford]}, config: {severity: warn}}
      - name: status
        data_tests:
          - accepted_values: {arguments: {values: [open, shipped, "won''t ship"]}}
      - name: customer_id
        data_tests:
          - relationships: {arguments: {to: "ref('customers')", field: id}}
  - name: customers
    columns:
      - name: id
        constraints: [{type: primary_key}]
