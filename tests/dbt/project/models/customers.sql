select distinct customer_id as id from {{ source('raw', 'order_lines') }} where customer_id is not null
